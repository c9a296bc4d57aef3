"""Skerry: train language models across network blocks."""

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
