"""Whether the storage has room for a job. One that started without would have nowhere to save."""

import time
from concurrent.futures import Future, wait

from skerry.storage import StorageError
from skerry_service.background import in_background
from skerry_service.scheduling.sizing import Planner
from skerry_service.storage import Storage

CHECKPOINT_BYTES, EXPORT_BYTES = 12, 4
"""For each parameter, at most."""
ANSWER_S = 5.0
REMOTE_FRESH_S = 10.0
"""How long an object store's consent stands, since each request to it costs money."""


class Room:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._trial: Future[int | None] | None = None
        self._trusted_until = 0.0

    def lacking(self, planners: dict[str, Planner]) -> dict[str, str]:
        """Why each of these jobs has to wait, if it has to."""
        if not planners or time.monotonic() < self._trusted_until:
            return {}
        where = f"the storage {self._storage.uri}"
        try:
            free = self._free_bytes()
        except StorageError as error:
            return dict.fromkeys(planners, f"It waits, since {where} takes no writes: {error}.")
        if free is None:
            self._trusted_until = time.monotonic() + REMOTE_FRESH_S
            return {}
        needs = {job_id: _need(planner) for job_id, planner in planners.items()}
        # Without the free bytes, since each new reason is an event.
        return {
            job_id: f"It waits for room: {where} has less than the {size / 1e6:,.1f} MB that its "
            f"{what} takes. Remove old jobs or uploads."
            for job_id, (what, size) in needs.items()
            if size > free
        }

    def _free_bytes(self) -> int | None:
        # On a thread, since a hung mount must not hang the scheduler.
        trial = self._trial = self._trial or in_background("room", self._storage.try_writing)
        if not wait([trial], ANSWER_S).done:
            raise StorageError("it does not answer")
        self._trial = None
        return trial.result()


def _need(planner: Planner) -> tuple[str, int]:
    spec, weights = planner.spec, planner.shape.weights
    exported = weights.trained if spec.lora and not spec.lora.merge else weights.held
    saved = 0 if spec.checkpoint.every is None else weights.trained
    needs = ("model", EXPORT_BYTES * exported), ("checkpoint", CHECKPOINT_BYTES * saved)
    return max(needs, key=lambda need: need[1])
