"""RMS normalization of a vector that is itself split over the tensor group, as in OLMo 2."""

import torch
from torch import Tensor, nn

from skerry_worker.runtime.comm.group import Group
from skerry_worker.runtime.mp.collectives import SumShared


class SplitRMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, full_width: int, eps: float, group: Group) -> None:
        super().__init__()
        self.weight, self.full_width, self.eps, self.group = weight, full_width, eps, group

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        squares = SumShared.apply(wide.square().sum(-1, keepdim=True), self.group)
        return (self.weight * wide * torch.rsqrt(squares / self.full_width + self.eps)).to(x.dtype)
