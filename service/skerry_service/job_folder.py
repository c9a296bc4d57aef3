"""Where a job's files lie in the storage."""

from typing import Literal

JOBS = "jobs"


def job_folder(root: str, job_id: str, *part: Literal["checkpoints", "logs", "model"]) -> str:
    return "/".join([root.rstrip("/"), JOBS, job_id, *part])
