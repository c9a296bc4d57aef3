"""Skerry: train language models across network blocks."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from skerry.faults import SkerryError, SpecError
    from skerry.job import JobState
    from skerry.sdk.asynchronous import AsyncClient, AsyncJob
    from skerry.sdk.blocking import Client, Job
    from skerry.sdk.errors import (
        ApiError,
        AuthError,
        JobError,
        NotFoundError,
        UnreachableError,
        WaitTimeoutError,
    )
    from skerry.spec import JobSpec

__all__ = [
    "ApiError",
    "AsyncClient",
    "AsyncJob",
    "AuthError",
    "Client",
    "Job",
    "JobError",
    "JobSpec",
    "JobState",
    "NotFoundError",
    "SkerryError",
    "SpecError",
    "UnreachableError",
    "WaitTimeoutError",
]
_HOMES = ("faults", "job", "spec", "sdk.errors", "sdk.asynchronous", "sdk.blocking")

if not TYPE_CHECKING:  # which would let any misspelt name pass

    def __getattr__(name: str) -> object:
        """These load at first use, since workers import this package, and never the SDK."""
        for home in _HOMES if name in __all__ else ():
            if found := getattr(import_module(f"skerry.{home}"), name, None):
                return found
        raise AttributeError(f"module 'skerry' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
