"""The folder of a `skerry run`. It outlives the command if the job is unfinished."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from skerry.cli.terminal import note
from skerry.faults import SkerryError
from skerry.job import JobInfo
from skerry.sdk.places import Target, located
from skerry.sdk.settings import home


class _Record(BaseModel):
    version: Literal[1] = 1
    job: JobInfo
    output: str


class KeptRun:
    """As a context, it holds the folder, and at the end removes it or says how to go on."""

    job: JobInfo
    output: str

    def __init__(self, folder: Path) -> None:
        self.home = folder
        self.needed = False

    @classmethod
    def new(cls) -> Self:
        try:
            home().mkdir(mode=0o700, parents=True, exist_ok=True)
            (home() / "runs").mkdir(exist_ok=True)
            return cls(Path(tempfile.mkdtemp(prefix="", dir=home() / "runs")))
        except OSError as error:
            raise SkerryError(f"SKERRY_HOME: cannot write to {home()}: {error.strerror}.") from None

    @classmethod
    def find(cls, job_id: str) -> Self | None:
        for file in home().glob("runs/*/run.json"):
            with suppress(OSError, ValidationError):
                record = _Record.model_validate_json(file.read_bytes())
                if record.job.id == job_id:
                    kept = cls(file.parent)
                    kept.job, kept.output, kept.needed = record.job, record.output, True
                    return kept
        return None

    def note(self, job: JobInfo, output: Target) -> None:
        """From here on the job can be found again, even if this command is killed."""
        where = located(output)
        self.output = str(where.absolute() if isinstance(where, Path) else where)
        self.job, self.needed = job, True
        draft = self.home / "run.draft"
        draft.write_text(_Record(job=job, output=self.output).model_dump_json())
        draft.replace(self.home / "run.json")

    def discard(self) -> None:
        with self:
            self.needed = False

    def __enter__(self) -> Self:
        import fcntl  # here, since the rest of the client also runs on Windows

        self._lock = os.open(self.home, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise SkerryError(
                f"Job {self.job.id} is being run. Press Ctrl-C there first."
            ) from None
        return self

    def __exit__(self, *exception: object) -> None:
        if self.needed:
            advice = f"The job is kept in {self.home}. To go on:\n  skerry resume {self.job.id}"
            note(advice)
        else:
            shutil.rmtree(self.home, ignore_errors=True)
            with suppress(OSError):  # unless others use it
                self.home.parent.rmdir()
        os.close(self._lock)
