"""Moves the optimizer's shards to and from records that name no layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from skerry_worker.checkpoint.boxes import Box, boxes_of
from skerry_worker.checkpoint.folder import DamageError, Folder, Reader, Record, box_of
from skerry_worker.distopt.buckets import State
from skerry_worker.distopt.optimizer import DistributedAdamW
from skerry_worker.models.pieces import Piece

# Survivors cannot know who else is left, so several write each shard. All would be wasteful.
RESCUE_COPIES = 3


@dataclass(frozen=True)
class Shards:
    pieces: list[Piece]
    optimizer: DistributedAdamW

    def snapshot(self, rescue: bool) -> list[Record]:
        """Copies, on the CPU. Where several replicas hold a bucket's state, they take turns."""
        by_parameter = {piece.parameter: piece for piece in self.pieces}
        duplicates = self.optimizer.replicas.duplicates(self.optimizer.settings.shard)
        records = []
        for number, bucket in enumerate(self.optimizer.buckets):
            writes = _is_writer(number, duplicates, RESCUE_COPIES if rescue else 1)
            if writes and (rescue or bucket.sharing.counted):
                for piece in map(by_parameter.__getitem__, bucket.members):
                    for state in bucket.states_of(piece.parameter):
                        records += [
                            (piece.name, box, torch.stack(views).cpu())
                            for box, views in _views(piece, state)
                        ]
        return records

    def load(self, folder: Folder, index: dict[str, Any]) -> None:
        """Fill this rank's shards. Raises `DamageError` if any element is wrong or absent."""
        with folder.reader() as read:
            for piece in self.pieces:
                stored = [(box_of(entry), entry) for entry in index["tensors"].get(piece.name, [])]
                for state in self.optimizer.states_of(piece.parameter):
                    for box, views in _views(piece, state):
                        if not _fill(views, box, stored, read):
                            raise DamageError(f"part of {piece.name} is missing")


def _is_writer(bucket: int, duplicates: list[tuple[int, int]], copies: int) -> bool:
    """Whether this rank is among the `copies` holders that write the bucket.

    Writers are evenly spaced, since neighbours share a node and are lost together.
    """
    for index, count in duplicates:
        bucket, turn = divmod(bucket - index, count)
        if turn * copies % count >= copies:
            return False
    return True


def _views(piece: Piece, state: State) -> Iterator[tuple[Box, list[Tensor]]]:
    flats = (state.master, state.exp_avg, state.exp_avg_sq)
    for part, box in boxes_of(piece, state.run):
        yield box, [flat[part].view(box.shape) for flat in flats]


def _fill(
    views: list[Tensor], box: Box, stored: list[tuple[Box, dict[str, Any]]], read: Reader
) -> bool:
    filled = torch.zeros(box.shape, dtype=torch.bool)
    for stored_box, entry in stored:
        if (common := box.meet(stored_box)) and not filled[common.within(box)].all():
            for view, values in zip(views, read(entry), strict=True):
                view[common.within(box)] = values[common.within(stored_box)]
            filled[common.within(box)] = True
    return bool(filled.all())
