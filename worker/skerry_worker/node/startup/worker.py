"""The stub that the raylet runs for a worker. It has one forked, or else becomes an ordinary one.

It runs as a file and imports little, since each actor waits for it. A raylet keeps this path
through an upgrade, so the path and the two variables must stay.
"""

import marshal
import os
import socket
import sys
from contextlib import suppress

ADDRESS, PROGRAM = "_SKERRY_WORKER_TEMPLATE", "_SKERRY_RAY_WORKER"
"""These variables hold the template's abstract socket, and the file of Ray's own worker."""
ANSWER_S = 10.0
"""Enough for a template that is still importing. Then a worker starts without it."""


def is_own_user(line: socket.socket) -> bool:
    """Of its other end. An abstract socket has no file permissions to keep other users out."""
    credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _, user, _ = memoryview(credentials).cast("I")
    return user == os.geteuid()


def is_forked(line: socket.socket, arguments: list[str]) -> bool:
    with suppress(OSError):
        line.settimeout(ANSWER_S)
        line.connect(f"\0{os.environ[ADDRESS]}")
        if is_own_user(line):
            line.sendall(marshal.dumps((arguments, dict(os.environ))))
            return bool(line.recv(1))
    return False


if __name__ == "__main__":
    arguments = [os.environ[PROGRAM], *sys.argv[1:]]
    with socket.socket(socket.AF_UNIX) as line:
        # A runtime environment may bring other packages, or another Python.
        if "--runtime-env-hash=0" in arguments and is_forked(line, arguments):
            line.settimeout(None)
            line.recv(1)  # the raylet takes this process for the worker, so the two end together
            os._exit(0)
    os.execv(sys.executable, [sys.executable, *arguments])
