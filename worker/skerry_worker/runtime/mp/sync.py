"""Keeping a tensor group's ranks in step: one batch, and one value for what they all hold."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from skerry.spec.sections import MpSpec
from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.devices import upload


@dataclass(frozen=True)
class TensorSync:
    group: Group
    settings: MpSpec

    def batch(
        self, read: Callable[[], Tensor], shape: tuple[int, ...], device: torch.device
    ) -> Tensor:
        """The group's int32 batch, on the CPU. Only the ranks that must read call `read`."""
        if self.group.size == 1 or not self.settings.need_broadcast_data:
            return read()
        batch = read() if self.group.index == 0 else torch.zeros(shape, dtype=torch.int32)
        batch = upload(batch, device)
        self.group.broadcast(batch)
        return batch.cpu()

    def equalize(self, tensor: Tensor) -> None:
        """Undo drift between copies, which kernels that are not deterministic can cause."""
        if self.settings.sync_mode == "broadcast":
            self.group.broadcast(tensor)
        else:
            self.group.all_reduce(tensor)
            tensor.div_(self.group.size)
