"""Torch's private operators and names."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._C._profiler import _ExperimentalConfig
from torch.library import _scoped_library
from torch.utils._python_dispatch import TorchDispatchMode

_aten: Any = torch.ops.aten

# Attention over packed documents, and on CPUs with its normalizers.
packed_flash_attention = _aten._flash_attention_forward
packed_flash_attention_backward = _aten._flash_attention_backward
packed_efficient_attention = _aten._efficient_attention_forward
cpu_attention = _aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward
fused_rms_norm, fused_rms_norm_backward = _aten._fused_rms_norm, _aten._fused_rms_norm_backward

# For a rehearsal: the kernels that a GPU would choose, and how the host reads from one.
flash_attention = _aten._scaled_dot_product_flash_attention
efficient_attention = _aten._scaled_dot_product_efficient_attention
ITEM, COPY = _aten._local_scalar_dense.default, _aten._to_copy.default
DispatchMode = TorchDispatchMode


@contextmanager
def meta_kernels(
    attention: Any, rms_norm: Any, efficient_attention_backward: Any
) -> Iterator[None]:
    """For a while, these take the operators' place on the meta device."""
    with _scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", attention, "AutogradMeta")
        library.impl("_fused_rms_norm", rms_norm, "AutogradMeta")
        library.impl("_efficient_attention_backward", efficient_attention_backward, "AutogradMeta")
        yield


def profiling_all_threads() -> Any:
    """A profiler's `experimental_config`."""
    return _ExperimentalConfig(profile_all_threads=True)


def has_nccl_error(group: dist.ProcessGroup, device: torch.device) -> bool:
    backend: Any = group._get_backend(device)
    return backend.get_error() != torch._C._distributed_c10d.ErrorType.SUCCESS


def shallow_copy(module: nn.Module) -> nn.Module:
    """Its children and its tensors can be replaced without touching the original's."""
    view = copy.copy(module)
    view._modules = dict(module._modules)
    view._parameters, view._buffers = dict(module._parameters), dict(module._buffers)
    return view
