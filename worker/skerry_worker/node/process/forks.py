"""A fork server from the outside: what it can be asked, and its owner's side."""

import hashlib
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

import psutil

from skerry_worker.host_memory import nameless_file
from skerry_worker.node.startup.worker import is_own_user

FORK, ADOPT, INHERIT = b"!", b"+", b"?"
"""A request is one of these, and then any memory's key."""
INHERIT_S = 5.0


class Memory(NamedTuple):
    """A file in memory that a client lends to one child after another."""

    key: bytes
    descriptor: int


def memory_for(name: str, server: str, inherit: bool) -> Memory | None:
    """With `inherit`, that which a dead client of this name has left, if the server has it."""
    key, found = _digest(name).encode(), list[int]()
    if inherit:
        with socket.socket(socket.AF_UNIX) as line, suppress(OSError):
            line.settimeout(INHERIT_S)
            line.connect(server)
            line.sendall(INHERIT + key)
            found = socket.recv_fds(line, 1, 1)[1]
    descriptor = found[0] if found else nameless_file("state")
    return None if descriptor is None else Memory(key, descriptor)


class ForkServer:
    """Children may be asked for at once: they start when `module.preload()` has returned."""

    def __init__(self, module: str, name: str | None = None) -> None:
        """If an earlier owner has left a server of this name, that one is taken over."""
        self.address = _address(name)
        self.process: subprocess.Popen[bytes] | None = None
        """If it was started here."""
        self._pid: int | None = None
        self._line = self._adopt() or self._start(module)
        self._line.setblocking(False)

    @property
    def pid(self) -> int | None:
        """Of the process that serves now, once it has said so. None if there is none any more."""
        return self._pid if self.alive else None

    @property
    def alive(self) -> bool:
        if self.process:
            self.process.poll()  # or it would stay a zombie
        try:
            while said := self._line.recv(4096):
                self._pid = int(said.split()[-1])
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    @property
    def busy(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return (pid := self.pid) is not None and bool(psutil.Process(pid).children())
        return False

    def close(self) -> None:
        """Ends the server, and with it every child."""
        with suppress(OSError, ValueError):  # it may have ended, or been closed before
            self._line.shutdown(socket.SHUT_WR)
            while self.alive and select.select([self._line], [], [], 1)[0]:
                pass
            if pid := self.pid:
                os.kill(pid, signal.SIGKILL)
        self._line.close()
        if self.process:
            self.process.wait(10)

    def _adopt(self) -> socket.socket | None:
        line = socket.socket(socket.AF_UNIX)
        with suppress(OSError):
            line.settimeout(1)
            line.connect(self.address)
            if is_own_user(line):
                line.sendall(ADOPT)
                return line
        line.close()
        return None

    def _start(self, module: str) -> socket.socket:
        # With the first, torch.cuda.is_available() does not initialise the driver.
        environment = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "OMP_NUM_THREADS": "1"}
        environment["USE_HUB_KERNELS"] = "NO"  # some models would fetch code from the Hub
        ours, theirs = socket.socketpair()
        with theirs, socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(self.address)
            except OSError:  # something else has the name
                self.address = _address(None)
                listener.bind(self.address)
            listener.listen(socket.SOMAXCONN)
            descriptor = listener.fileno()
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-Pum",
                    "skerry_worker.node.process.server",
                    str(descriptor),
                    module,
                ],
                stdin=theirs.fileno(),
                pass_fds=[descriptor],
                env=os.environ | environment,
                start_new_session=True,  # Ray kills a dead owner's group, and ranks should go on
            )
        self._pid = self.process.pid
        return ours


def _address(name: str | None) -> str:
    """In the abstract namespace, which leaves no file behind."""
    return f"\0skerry-{_digest(name or secrets.token_hex())}"


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32]
