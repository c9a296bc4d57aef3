"""A rank's parameters: which train, who else holds them, and when their values are whole."""

import json
import zlib
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from skerry.plan import Rank
from skerry.spec import JobSpec
from skerry_worker.errors import InputError
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.devices import DTYPES
from skerry_worker.runtime.distopt.buckets import Sharing
from skerry_worker.runtime.distopt.exchange import Exchange
from skerry_worker.runtime.distopt.optimizer import DistributedAdamW
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.pieces import Copies, Piece, RankModel
from skerry_worker.runtime.mp.sync import TensorSync


def trains(piece: Piece) -> bool:
    """All do, but for what the model itself keeps fixed, or text never reaches."""
    return piece.parameter.requires_grad


class Parameters:
    """Gives a model's pieces their memory and values. Every replica holds them whole."""

    def __init__(
        self, model: RankModel, spec: JobSpec, mesh: Mesh, sync: TensorSync, exchange: Exchange
    ) -> None:
        self.model, self.mesh, self.dtype = model, mesh, DTYPES[mesh.plan.precision]
        self.trained = list(filter(trains, model.pieces))
        """Only these have a gradient, optimizer state and a place in checkpoints."""
        for piece in model.pieces:
            if not trains(piece):
                self._freeze(piece)
        sharings = _sharings(mesh, sync)
        shared = [
            (piece.parameter, sharings.get(piece.copies, Sharing())) for piece in self.trained
        ]
        self.optimizer = DistributedAdamW(
            shared, spec, mesh.plan, mesh.replicas, exchange, mesh.device
        )
        if spec.distopt.overlap_param_sync:
            for module, held in model.units:
                needed = [parameter for parameter in held if parameter.requires_grad]
                module.register_forward_pre_hook(partial(self._before_use, needed))

    def begin(self, blueprint: Blueprint, restored: bool) -> None:
        """From the first weights, or from the optimizer's restored shards."""
        if restored:
            self.optimizer.restore_parameters()
        else:
            for piece in self.trained:
                self.optimizer.load(piece.parameter, self.model.initial_value(piece))
        self.model.forget_initial_values()
        self._check_replicas_agree(blueprint)

    def settle(self) -> None:
        """Wait for the last update to reach them all."""
        self.optimizer.finish_parameters()

    def whole_values(self, in_fp32: Collection[str]) -> Callable[[Piece], Tensor]:
        """For an export. Every rank calls this, with the names whose master weights it needs."""
        rounded = (
            p.parameter for p in self.trained if p.name in in_fp32 and self.dtype.itemsize < 4
        )
        exact = self.optimizer.masters(rounded)
        return lambda piece: exact.get(piece.parameter, piece.parameter).detach()

    def _before_use(self, parameters: list[nn.Parameter], *_: Any) -> None:
        self.optimizer.wait_for(parameters)

    def _freeze(self, piece: Piece) -> None:
        parameter, device = piece.parameter.requires_grad_(False), self.mesh.device
        value = parameter.data if device.type == "meta" else self.model.initial_value(piece)
        parameter.data = value.to(device, self.dtype).contiguous()

    def _check_replicas_agree(self, blueprint: Blueprint) -> None:
        """They exchange only gradients and updates, so would never notice that they began apart."""
        world, values = self.mesh.world, [bucket.values for bucket in self.optimizer.buckets]
        # Sums of the bits as integers, which no device's order of adding changes.
        bits = {2: torch.int16, 4: torch.int32}
        sums = [int(flat.view(bits[flat.itemsize]).sum()) for flat in values]
        settings = blueprint.config.to_dict() | {"transformers_version": None}
        checksum = zlib.crc32(json.dumps([sums, settings], default=str).encode())
        everyones = world.gather(checksum) or []
        if fault := world.from_first(lambda: _disagreement(self.mesh.plan.ranks, everyones)):
            raise InputError(blueprint.field, fault)


def _sharings(mesh: Mesh, sync: TensorSync) -> dict[Copies, Sharing]:
    """How the copies of a parameter agree: after the replicas' sum, and so shard by shard."""
    tied = Sharing(mesh.embedding.index == 0, on_gradient=mesh.embedding.all_reduce)
    if mesh.tensor.size == 1:
        return {"tied": tied}
    settings = sync.settings
    in_tensor_group = partial(
        Sharing,
        counted=mesh.tensor.index == 0,
        on_value=sync.equalize if settings.sync_param else None,
        on_moment=sync.equalize if settings.sync_moment else None,
    )
    return {
        "tied": tied,
        "replicated": in_tensor_group(on_gradient=sync.equalize if settings.sync_grad else None),
        "partial": in_tensor_group(on_gradient=mesh.tensor.all_reduce),
    }


def _disagreement(places: list[Rank], checksums: list[int]) -> str | None:
    firsts: dict[tuple[int, int], Rank] = {}
    for place in places:
        first = firsts.setdefault((place.pipeline, place.tensor), place)
        if checksums[place.rank] != checksums[first.rank]:
            return (
                f"rank {first.rank} on {first.node} and rank {place.rank} on "
                f"{place.node} would start from different weights or configs. Give both nodes "
                "the same files, and the same versions of torch and transformers."
            )
    return None
