"""Slow work, kept off the scheduler's loop."""

import logging
import threading
import time
from collections.abc import Callable

from skerry_service.errors import NotFound

_RETRY_S = 1.0

log = logging.getLogger(__name__)


class Tasks:
    """At most one thread for each kind of work and job. Call it from one thread at a time."""

    def __init__(self, on_done: Callable[[], None]) -> None:
        self._on_done = on_done
        self._threads: dict[tuple[str, str], threading.Thread] = {}

    def ensure(self, kind: str, job_id: str, work: Callable[[], None]) -> None:
        if (kind, job_id) not in self._threads:
            # A daemon, since tokenizing can take hours and must not hold up the server's exit.
            thread = threading.Thread(
                target=self._run, args=(kind, job_id, work), name=f"{kind} {job_id}", daemon=True
            )
            self._threads[kind, job_id] = thread
            thread.start()

    def jobs(self, kind: str) -> set[str]:
        return {job_id for other, job_id in list(self._threads) if other == kind}

    def join(self, kind: str, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for (other, _), thread in list(self._threads.items()):
            if other == kind:
                thread.join(max(0, deadline - time.monotonic()))

    def _run(self, kind: str, job_id: str, work: Callable[[], None]) -> None:
        try:
            work()
        except NotFound:  # the job has ended and been deleted meanwhile
            pass
        except Exception:
            log.exception("Could not %s job %s; will try again", kind, job_id)
            time.sleep(_RETRY_S)
        finally:
            del self._threads[kind, job_id]
            self._on_done()
