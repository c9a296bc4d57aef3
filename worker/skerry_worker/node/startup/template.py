"""The process from which Ray's workers fork. It has imported Ray and the actors.

It ends once a file that it imported has changed. Workers then start as Ray's usually do, and so
always run what is installed.
"""

import importlib
import marshal
import os
import runpy
import signal
import socket
import sys
import threading
from contextlib import suppress

from skerry_worker.node.process.forking import (
    die_first_without_memory,
    die_with_parent,
    import_for_forks,
)
from skerry_worker.node.startup.worker import is_own_user


def stamps(files: list[str]) -> dict[str, tuple[int, int]]:
    found = {}
    for file in files:
        with suppress(OSError):
            status = os.stat(file)  # noqa: PTH116  for each of 800 files, before each fork
            found[file] = status.st_ino, status.st_mtime_ns
    return found


def imported_files() -> list[str]:
    files = (getattr(module, "__file__", None) for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def preload(program: str) -> dict[str, tuple[int, int]]:
    """Returns the stamps of what this process has imported."""
    before = stamps(imported_files())  # an upgrade meanwhile changes these too

    def imports() -> None:
        runpy.run_path(program)
        import skerry_worker.node.actors.supervisor  # noqa: F401  and so the other actors
        from skerry_worker.node.ray_private import LATE_IMPORTS

        for module in LATE_IMPORTS:
            with suppress(ImportError):
                importlib.import_module(module)

    import_for_forks(imports)
    return stamps(imported_files()) | before


def serve(listener: socket.socket, imported: dict[str, tuple[int, int]]) -> socket.socket:
    """Returns only in a forked process, with the line to its stub."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps them
    while True:
        line, _ = listener.accept()
        if stamps(list(imported)) != imported:
            sys.exit("The installed packages have changed, so workers are no longer forked.")
        with suppress(OSError):  # its stub goes on without
            if is_own_user(line) and os.fork() == 0:
                return line
        line.close()


def become_worker(line: socket.socket) -> None:
    def end_with_stub() -> None:
        with suppress(OSError):
            line.recv(1)
        os._exit(1)

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # the raylet kills a dead worker's whole group
    die_first_without_memory()
    with line.makefile("rb") as request:
        sys.argv, environment = marshal.load(request)
    os.environ.update(environment)
    line.sendall(b".")
    threading.Thread(target=end_with_stub, daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    descriptor, parent, program = sys.argv[1:]
    die_with_parent()
    if os.getppid() == int(parent):
        with socket.socket(fileno=int(descriptor)) as listener:
            line = serve(listener, preload(program))
        become_worker(line)
