"""What a process is doing, seen from outside. It needs no help from a thread inside."""

import time

import psutil

from skerry.messages.child import Activity

WINDOW_S = 0.5
BUSY_SHARE = 0.05
"""Of a core. The threads of a process that only waits use less."""


class ActivityMeter:
    def __init__(self) -> None:
        self._sample: tuple[int | None, float, float] = (None, 0.0, 0.0)
        self._activity: Activity = "idle"

    def read(self, pid: int | None) -> Activity:
        """Over the time since the last reading, or the one before if that is too short."""
        now, (known, then, used) = time.monotonic(), self._sample
        if pid is None:
            return "idle"
        if pid == known and now - then < WINDOW_S:
            return self._activity
        try:
            process = psutil.Process(pid)
            status, cpu_s = process.status(), sum(process.cpu_times()[:2])
        except psutil.Error:
            return "idle"
        self._sample = pid, now, cpu_s
        if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            self._activity = "stopped"
        elif status == psutil.STATUS_DISK_SLEEP or cpu_s - used > BUSY_SHARE * (now - then):
            self._activity = "busy"
        else:
            self._activity = "idle"
        return self._activity
