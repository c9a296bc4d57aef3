"""A rank's line to its supervisor: heartbeats out, orders in."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from skerry_worker.runtime.bootstrap.mesh import Mesh

BEAT_S = 1.0

Phase = Literal["starting", "training", "evaluating", "saving", "exporting", "rescuing"]


class Heartbeats:
    """Runs on a thread of its own, since the rank may be stuck when it matters."""

    def __init__(
        self, emit: Callable[[dict[str, Any]], None], orders: "queue.SimpleQueue[str] | None"
    ) -> None:
        self.phase: Phase = "starting"
        self.step = 0
        self.progress = 0
        self.mesh: Mesh | None = None
        self.pause_asked = False
        self.aborted = threading.Event()
        self._emit = emit
        if orders is not None:
            threading.Thread(
                target=self._listen, args=[orders], name="heartbeats", daemon=True
            ).start()

    def advance(self) -> None:
        self.progress += 1

    def abort(self) -> None:
        self.aborted.set()
        if self.mesh:
            self.mesh.abort()

    def _listen(self, orders: "queue.SimpleQueue[str]") -> None:
        seen = None
        while True:
            stalled, seen = self.progress == seen, self.progress
            self._emit(
                {
                    "type": "heartbeat",
                    "phase": self.phase,
                    "step": self.step,
                    "progress": seen,
                    "collective": self.mesh.waiting_in() if self.mesh and stalled else None,
                }
            )
            with suppress(queue.Empty):
                if orders.get(timeout=BEAT_S) == "pause":
                    self.pause_asked = True
                else:  # aborting NCCL can take long, and heartbeats must go on
                    threading.Thread(target=self.abort, name="abort", daemon=True).start()
