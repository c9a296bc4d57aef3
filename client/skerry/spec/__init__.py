"""The job spec: one model for the SDK, the command line and REST."""

from skerry.spec.job import JobSpec

__all__ = ["JobSpec"]
