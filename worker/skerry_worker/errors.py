"""The failures that a supervisor treats differently from a plain exception."""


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
    # By name and text, since this module loads without torch and CPUs raise a plain RuntimeError.
    named = type(error).__name__ in ("OutOfMemoryError", "MemoryError")
    return named or "DefaultCPUAllocator" in str(error) or "std::bad_alloc" in str(error)
