"""What an export is made from, and how ranks bring its tensors together, one at a time."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self

import torch
from torch import Tensor

from skerry.spec import JobSpec
from skerry_worker.runtime.comm.control import ControlGroup
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.devices import return_freed_memory
from skerry_worker.runtime.lora.selection import Selection
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.pieces import Piece
from skerry_worker.runtime.models.tensor_files import Index
from skerry_worker.runtime.training.trainer import Trainer

Places = dict[str, list[Index]]
"""By name, where the values that a rank sends belong in the whole tensor."""


class Tensors(Protocol):
    """Trained tensors, of which the rank that writes a stage's files takes each whole."""

    is_writer: bool

    def take(self, name: str) -> Tensor: ...
    def finish(self) -> None: ...


@dataclass(frozen=True)
class TrainedModel:
    """On a job's ranks, or in a checkpoint, whose one reader is a world of its own."""

    spec: JobSpec
    blueprint: Blueprint
    selection: Selection | None
    dtype: torch.dtype
    world: ControlGroup
    pipeline: ControlGroup
    names: list[str]
    """What this rank's stage trained."""
    tensors: Callable[[list[str], Collection[str]], Tensors]
    """Of some of those names. The second ones are wanted in fp32."""
    buffers: dict[str, Tensor]
    """Those that are at hand, and would be costly to make again."""

    @classmethod
    def on_ranks(cls, trainer: Trainer, blueprint: Blueprint) -> Self:
        is_built = not (blueprint.family or blueprint.spec.name)
        return cls(
            trainer.spec,
            blueprint,
            trainer.selection,
            trainer.parameters.dtype,
            trainer.mesh.world,
            trainer.mesh.pipeline,
            list(_stage_pieces(trainer)),
            partial(Gathering, trainer),
            dict(trainer.model.module.named_buffers()) if is_built else {},
        )

    def own_and_added(self) -> tuple[list[str], list[str]]:
        """The names that are the model's own, and those that trained beside them."""
        own = self.blueprint.outline.state_dict()
        return [name for name in self.names if name in own], sorted({*self.names} - own.keys())


def _stage_pieces(trainer: Trainer) -> dict[str, list[Piece]]:
    """This rank's trained pieces by name. A tied matrix is the first stage's."""
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for piece in trainer.parameters.trained:
        if piece.copies not in ("tied", "partial_tied") or trainer.mesh.pipeline.index == 0:
            pieces[piece.name].append(piece)
    return dict(pieces)


class Gathering:
    """All ranks of a stage make one, with the same `names`, and `finish` it.

    Values travel in the first copy of the model: through each expert group to its first rank, and
    from there through the tensor group. The other replicas only help to make pieces whole.
    """

    def __init__(self, trainer: Trainer, names: list[str], in_fp32: Collection[str]) -> None:
        self._mesh = mesh = trainer.mesh
        self._pieces, self._due = _stage_pieces(trainer), deque(names)
        self._parameters, self._in_fp32 = trainer.parameters, in_fp32
        self._sends = not mesh.place.sequence and mesh.place.data < mesh.expert.size
        self.is_writer = not (mesh.place.sequence or mesh.place.data or mesh.tensor.index)
        self._from_experts: list[Places] = []
        self._from_tensor: list[Places] = []
        if self._sends:
            mine = {n: [p.index for p in self._pieces[n] if self._is_sent(p)] for n in names}
            self._from_experts = mesh.expert.gather_objects(mine)
            if mesh.expert.index == 0:
                passed = {n: [at for rank in self._from_experts for at in rank[n]] for n in names}
                self._from_tensor = mesh.tensor.gather_objects(passed)

    def take(self, name: str) -> Tensor:
        """On the writer, in the order of the names."""
        assert name == self._due[0]
        whole = None
        for index, value in self._arriving(self._due.popleft()):
            if whole is None:
                whole = torch.empty(self._pieces[name][0].whole_shape, dtype=value.dtype)
            whole[index] = value
        assert whole is not None
        return whole

    def finish(self) -> None:
        """Also after a failed write, since the others are still sending."""
        while self._due:
            deque(self._arriving(self._due.popleft()), maxlen=0)

    def _is_sent(self, piece: Piece) -> bool:
        """Of a piece's copies, the first."""
        mesh, is_split = self._mesh, piece.copies in ("none", "tied")
        in_tensor_group = is_split or not mesh.tensor.index
        return self._sends and in_tensor_group and (piece.is_expert or not mesh.expert.index)

    def _arriving(self, name: str) -> Iterator[tuple[Index, Tensor]]:
        pieces = self._pieces[name]
        like: list[Tensor] = []  # an empty one, of the type and device that peers send

        def own() -> Iterator[tuple[Index, Tensor]]:
            for piece in pieces:
                value = self._parameters.value(piece, name in self._in_fp32)  # a collective
                return_freed_memory(value.numel())
                like[:] = [value.new_empty(0)]
                if self._is_sent(piece):
                    yield piece.index, value

        def relayed(
            found: Iterable[tuple[Index, Tensor]], group: Group, places: list[Places]
        ) -> Iterator[tuple[Index, Tensor]]:
            for index, value in found:
                if not group.index:
                    yield index, value
                elif value.numel():
                    group.exchange([(0, value.contiguous())], [], "export").wait()
            whole = torch.empty(pieces[0].whole_shape, device="meta")
            for peer in range(1, 0 if group.index else len(places)):
                for index in (index for index in places[peer][name] if whole[index].numel()):
                    value = like[0].new_empty(whole[index].shape)
                    group.exchange([], [(peer, value)], "export").wait()
                    yield index, value

        found = relayed(own(), self._mesh.expert, self._from_experts)
        return relayed(found, self._mesh.tensor, self._from_tensor)
