"""Which code a tensor takes."""

import ctypes

import torch
from torch import Tensor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def is_gpu(place: Tensor | torch.device) -> bool:
    """The meta device counts as one, so that a rehearsal takes the GPU's way."""
    return (place.device if isinstance(place, Tensor) else place).type != "cpu"


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From pageable memory, the copy would make the host wait for the device."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def return_freed_memory(elements: int) -> None:
    """Call it for each of many passing tensors. Where they are large, glibc often fails to reuse
    one's memory for the next, and would end up keeping that of most."""
    if elements >= 2**15 and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
