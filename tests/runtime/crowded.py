"""Imported by processes from which more ranks fork than there are cores.

Gloo's socket thread spins while another thread holds a socket's lock. If it has just taken that
thread's core, it spins for its whole turn, which came to a third of a tiny job's CPU time. So no
thread takes another's core as it wakes, and gloo's has a low priority.
"""

import os
from contextlib import suppress
from pathlib import Path

from skerry_worker.runtime.bootstrap.mesh import Mesh


def _connect(mesh, connect=Mesh.connect):
    warnings = connect(mesh)
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has ended
            if (thread / "comm").read_text() == "gloo_tcp_loop\n":
                os.setpriority(os.PRIO_PROCESS, int(thread.name), 15)
    return warnings


os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # threads and forks inherit it
Mesh.connect = _connect
