"""The failures that a supervisor treats differently from a plain exception."""

import re

# Only torch's own allocator raises `OutOfMemoryError`.
OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator|std::bad_alloc"
    r"|(CUDA (driver )?error|\[CUDA\]): out of memory"  # CUDA itself, and Triton
    r"|Cuda failure (2 )?'out of memory'|Failed to CUDA (calloc|malloc)"  # NCCL
    r"|CU(BLAS|DNN)_STATUS_\w*ALLOC(ATION)?_FAILED"
)


class InputError(Exception):
    """The user's input is at fault, so trying again would not help."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(field, message)
        self.field = field
        self.message = message

    def __str__(self) -> str:
        return f"{self.field}: {self.message}"


class PeerError(Exception):
    """Communication failed, most likely because another rank did first."""


def is_out_of_memory(error: BaseException) -> bool:
    # By name and text, since this module loads without torch.
    named = type(error).__name__ in ("OutOfMemoryError", "MemoryError")
    return named or bool(OUT_OF_MEMORY.search(str(error)))
