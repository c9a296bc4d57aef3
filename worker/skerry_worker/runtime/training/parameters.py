"""A rank's parameters: which train, who else holds them, and when their values are whole."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from skerry.plan import Rank
from skerry.rules.replicas import bucket_elements
from skerry.spec import JobSpec
from skerry_worker.errors import InputError
from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.devices import DTYPES, return_freed_memory
from skerry_worker.runtime.distopt.buckets import (
    Bucket,
    Flat,
    Sharing,
    buckets_by_parameter,
    make_flats,
)
from skerry_worker.runtime.distopt.exchange import Exchange
from skerry_worker.runtime.distopt.optimizer import DistributedAdamW
from skerry_worker.runtime.distopt.replicas import Replicas
from skerry_worker.runtime.models.blueprint import Blueprint
from skerry_worker.runtime.models.pieces import Piece, RankModel
from skerry_worker.runtime.mp.sync import TensorSync
from skerry_worker.runtime.training.sharded_layers import ShardedLayers, sharded_layers


class Parameters:
    """Gives a model's pieces their memory and values."""

    def __init__(
        self, model: RankModel, spec: JobSpec, mesh: Mesh, sync: TensorSync, exchange: Exchange
    ) -> None:
        self.model, self.mesh, self.dtype = model, mesh, DTYPES[mesh.plan.precision]
        self.trained = [piece for piece in model.pieces if piece.parameter.requires_grad]
        """Only these have a gradient, optimizer state and a place in checkpoints."""
        self._has_begun = False
        layers = sharded_layers(model.module, model.units) if mesh.plan.shard_params else {}
        by_copies = _sharings(mesh, sync)

        def sharing(piece: Piece) -> Sharing:
            replicas = self._replicas(piece)
            shared = by_copies.get(piece.copies) if piece.parameter.requires_grad else None
            layer = layers.get(piece.parameter)
            return replace(shared or Sharing(replicas), replicas=replicas, layer=layer)

        fixed = [(p, sharing(p)) for p in model.pieces if not p.parameter.requires_grad]
        frozen = self._place_frozen(fixed)
        trained = {piece.parameter: sharing(piece) for piece in self.trained}
        self.optimizer = DistributedAdamW(trained, spec, mesh.plan, exchange, mesh.device)
        self._buckets_of = self.optimizer.buckets_of | buckets_by_parameter(frozen)
        self._sharded = {p for p in layers if p in self._buckets_of}
        if self._sharded:
            _refuse_layerdrop(model.module.config)
            self.optimizer.layers = ShardedLayers(
                model.module, model.units, frozen, self.optimizer, mesh.backend.meter
            )
        if spec.distopt.overlap_param_sync:
            for module, held in model.units:
                needed = [p for p in held if p.requires_grad and p not in self._sharded]
                module.register_forward_pre_hook(partial(self._before_use, needed))

    def begin(self, blueprint: Blueprint, restored: bool, blocks_differ: bool = False) -> None:
        """From the first weights, or from the optimizer's restored shards.

        A reference's pass begins from the first weights too, before the job does.
        """
        if restored:
            self.optimizer.restore_parameters()
        elif self._has_begun:
            return
        else:
            for piece in self.trained:
                if _held(piece, self.optimizer.buckets_of[piece.parameter]):
                    self.optimizer.load(piece.parameter, self.model.initial_value(piece))
        self._has_begun = True
        self.model.forget_initial_values()
        self._check_replicas_agree(blueprint, blocks_differ)

    def settle(self) -> None:
        """Wait for the last update to reach them all."""
        self.optimizer.finish_parameters()

    def value(self, piece: Piece, in_fp32: bool = False) -> Tensor:
        """A trained piece, in the compute type or from the master weights.

        Every rank that holds it calls this, for all pieces in one order, after `settle`.
        """
        parameter, optimizer = piece.parameter, self.optimizer
        if in_fp32 and self.dtype.itemsize < 4:
            return optimizer.whole(parameter, from_masters=True)
        if parameter not in self._sharded:
            return parameter.detach()
        return optimizer.whole(parameter, False).to(optimizer.param_wire).to(self.dtype)

    def resident(self) -> Iterator[Tensor]:
        """What takes memory between steps."""
        yield from (p.parameter for p in self.model.pieces if p.parameter not in self._buckets_of)
        yield from self.optimizer.exchange.resident()
        for bucket in self._buckets():
            yield from (bucket.values, bucket.grad)
            for state in bucket.states:
                yield from (state.master, state.exp_avg, state.exp_avg_sq)

    def _buckets(self) -> list[Bucket]:
        return list(dict.fromkeys(b for buckets in self._buckets_of.values() for b in buckets))

    def _before_use(self, parameters: list[nn.Parameter], *_: Any) -> None:
        self.optimizer.wait_for(parameters)

    def _place_frozen(self, pieces: list[tuple[Piece, Sharing]]) -> list[Flat]:
        """Returns those that are sharded."""
        device, cap = self.mesh.device, bucket_elements(self.mesh.plan.bucket_cap_mb)
        sharded = {p.parameter: s for p, s in pieces if s.layer is not None}
        flats = make_flats(sharded, cap, self.dtype, device)
        buckets_of = buckets_by_parameter(flats)
        for piece, _ in pieces:
            parameter, is_real = piece.parameter, device.type != "meta"
            if parameter not in sharded:
                value = self.model.initial_value(piece) if is_real else parameter.data
                parameter.data = value.to(device, self.dtype).contiguous()
            elif is_real and (held := _held(piece, buckets_of[parameter])):
                value = self.model.initial_value(piece).reshape(-1)
                for run, values in held:
                    values.copy_(value[run])
        return flats

    def _check_replicas_agree(self, blueprint: Blueprint, blocks_differ: bool) -> None:
        """They exchange only gradients and updates, so would never notice that they began apart."""
        mesh = self.mesh
        settings = blueprint.config.to_dict() | {"transformers_version": None}
        config = zlib.crc32(json.dumps(settings, default=str).encode())
        parts: dict[int | None, Replicas] = {None: mesh.replicas}
        if mesh.expert.size > 1:
            parts[mesh.expert.index] = mesh.expert_replicas
        mine: dict[Any, Any] = {}
        for experts, replicas in parts.items():
            part = mesh.place.pipeline, mesh.place.tensor, experts
            mine[part] = config, self._checksum(replicas, trained=False)
            mine[part, blocks_differ and replicas.shard_group] = self._checksum(replicas, True)
        if fault := mesh.world.decide(mine, partial(_disagreement, mesh.plan.ranks)):
            raise InputError(blueprint.field, fault)

    def _checksum(self, replicas: Replicas, trained: bool) -> int:
        """Of the values that these replicas have in common, whole or between them."""
        learning = set(self.optimizer.buckets)
        buckets = [
            b for b in self._buckets() if b.replicas is replicas and (b in learning) == trained
        ]
        whole = [bucket.values for bucket in buckets if not bucket.is_sharded]
        for piece in () if trained else self.model.pieces:
            if piece.parameter not in self._buckets_of and self._replicas(piece) is replicas:
                whole.append(piece.parameter.data)
        sums = [_sum_of_bits(values) for values in whole]
        if shards := [_sum_of_bits(bucket.values) for bucket in buckets if bucket.is_sharded]:
            replicas.shard.all_reduce(total := torch.stack(shards).sum()[None])
            sums.append(total[0])
        return zlib.crc32(json.dumps(torch.stack(sums).tolist() if sums else []).encode())

    def _replicas(self, piece: Piece) -> Replicas:
        return self.mesh.expert_replicas if piece.is_expert else self.mesh.replicas


def _held(piece: Piece, buckets: list[Bucket]) -> list[tuple[slice, Tensor]]:
    return [part for bucket in buckets for part in bucket.values_of(piece.parameter)]


def _sum_of_bits(values: Tensor) -> Tensor:
    """As integers, which no order of adding changes. In parts, since each is widened to 64 bits."""
    return_freed_memory(values.numel())
    bits = values.view(-1).view({2: torch.int16, 4: torch.int32}[values.itemsize])
    return torch.stack([part.sum() for part in bits.split(2**22)]).sum()


def _refuse_layerdrop(config: Any) -> None:
    for name, value in config.get_text_config().to_dict().items():
        if name.endswith("layerdrop") and name != "encoder_layerdrop" and value:
            message = "replicas that skip different layers cannot gather them together. Write 0."
            raise InputError(f"model.config.{name}", f"with distopt.shard_params, {message}")


def _sharings(mesh: Mesh, sync: TensorSync) -> dict[str, Sharing]:
    """How the copies of a parameter agree: after the replicas' sum, and so shard by shard."""
    tied = Sharing(mesh.replicas, mesh.embedding.index == 0, on_gradient=mesh.embedding.all_reduce)
    if mesh.tensor.size == 1:
        return {"tied": tied}

    def sum_in_both(grad: Tensor) -> None:
        mesh.tensor.all_reduce(grad)
        mesh.embedding.all_reduce(grad)

    settings = sync.settings
    in_tensor_group = partial(
        Sharing,
        mesh.replicas,
        counted=mesh.tensor.index == 0,
        on_value=sync.equalize if settings.sync_param else None,
        on_moment=sync.equalize if settings.sync_moment else None,
    )
    return {
        "tied": tied,
        "replicated": in_tensor_group(on_gradient=sync.equalize if settings.sync_grad else None),
        "partial": in_tensor_group(on_gradient=mesh.tensor.all_reduce),
        "partial_tied": in_tensor_group(
            counted=tied.counted and mesh.tensor.index == 0, on_gradient=sum_in_both
        ),
    }


def _disagreement(places: list[Rank], checksums: list[dict[Any, Any]]) -> str | None:
    """Each rank has a checksum for each part of the model that it holds."""
    firsts: dict[Any, Rank] = {}
    for place in places:
        for part, checksum in checksums[place.rank].items():
            first = firsts.setdefault(part, place)
            if checksum != checksums[first.rank][part]:
                return (
                    f"rank {first.rank} on {first.node} and rank {place.rank} on "
                    f"{place.node} would start from different weights or configs. Give both nodes "
                    "the same files, and the same versions of torch and transformers."
                )
    return None
