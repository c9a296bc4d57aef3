"""Imported by processes from which more ranks fork than there are cores.

Gloo's socket thread spins while another thread holds a socket's lock. If it has just taken that
thread's core, it spins for its whole turn, which came to a third of a tiny job's CPU time.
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
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
                os.setpriority(os.PRIO_PROCESS, int(thread.name), 10)
    return warnings


Mesh.connect = _connect
