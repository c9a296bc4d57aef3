"""Replicas exchange only gradients and updates, so those that began apart would never notice."""

import json
import zlib
from typing import Any

import torch
from torch import Tensor

from skerry.plan import Rank
from skerry_worker.errors import InputError
from skerry_worker.runtime.bootstrap.mesh import Mesh


def check_replicas_agree(mesh: Mesh, values: list[Tensor], config: Any, field: str) -> None:
    """Every rank calls this, with its parameters. Only a checksum travels, between the hosts."""
    # Sums of the bits as integers, which no device's order of adding changes.
    bits = {2: torch.int16, 4: torch.int32}
    sums = torch.stack([flat.view(bits[flat.itemsize]).sum() for flat in values]).tolist()
    settings = config.to_dict() | {"transformers_version": None}
    checksum = zlib.crc32(json.dumps([sums, settings], default=str).encode())
    everyones = mesh.world.gather(checksum) or []
    if fault := mesh.world.from_first(lambda: _disagreement(mesh.plan.ranks, everyones)):
        raise InputError(field, fault)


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
