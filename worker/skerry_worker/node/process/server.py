"""The fork server. It has one thread, so that forking is safe.

A client connects and passes the descriptors of the child's channel, its output and any memory. The
server answers with two lines, the child's pid and later its exit status. If the client hangs up
first, for whatever reason, the child's process group is killed.

The imports are paid for once: a spare takes a dead server's place, and a new owner a dead one's.
"""

import ctypes
import importlib
import os
import selectors
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from typing import NamedTuple, NoReturn

from skerry_worker.node.process import task
from skerry_worker.node.process.forking import (
    die_first_without_memory,
    die_with_parent,
    import_for_forks,
)
from skerry_worker.node.process.forks import ADOPT, INHERIT
from skerry_worker.node.startup.worker import is_own_user

CUDA_ERROR_NOT_INITIALIZED = 3
OWNER = 0
"""The descriptor of a socket, which the owner holds open."""
HEIR_S = 20.0
"""How long a dead client's memory waits for the one that takes its place."""


class _Lent(NamedTuple):
    """A client's memory, which is held here too in case the client dies."""

    descriptor: int
    child: int | None
    until: float = 0.0
    """Once the child has ended."""


class _TakeOverError(Exception):
    """In a spare whose server has died. It leaves the calls in which it was forked."""


def cuda_is_initialised() -> bool:
    """Whether anything has called `cuInit`, after which a forked child cannot use a GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_ERROR_NOT_INITIALIZED


def preload(module: str) -> bool:
    """Returns whether children can go on from this process's state."""
    try:
        import_for_forks(lambda: importlib.import_module(module).preload())
    except Exception:
        traceback.print_exc()  # a fresh child meets it again, and reports it to its job
        return False
    return not cuda_is_initialised()


class Server:
    def __init__(self, listener: socket.socket, warm: bool) -> None:
        self.listener = listener
        self.warm = warm
        self.owned = True
        self.clients: dict[int, socket.socket] = {}
        self.memories: dict[bytes, _Lent] = {}
        self.selector = selectors.PollSelector()
        self.signals, self.wakeup = socket.socketpair()
        self.spare: socket.socket | None = None

    def serve(self) -> None:
        """Returns once the owner has gone, and the last child has ended."""
        self.wakeup.setblocking(False)
        signal.set_wakeup_fd(self.wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for source in (OWNER, self.listener, self.signals):
            self.selector.register(source, selectors.EVENT_READ)
        self._greet_owner()
        while self.owned or self.clients or self.selector.select(0):
            left = {name: lent.until for name, lent in self.memories.items() if not lent.child}
            for name in (name for name, until in left.items() if until < time.monotonic()):
                self._forget(name)
            for key, _ in self.selector.select(1 if left else None)[:1]:
                self._attend(key)
        self._dismiss_spare()

    def _attend(self, key: selectors.SelectorKey) -> None:
        if key.fileobj == OWNER:
            self.selector.unregister(OWNER)
            self.owned = False
        elif key.fileobj is self.listener:
            self._accept()
        elif key.fileobj is self.signals:
            self.signals.recv(4096)
            self._reap()
        elif key.fileobj is self.spare:
            self._renew_spare()
        else:
            self.selector.unregister(key.fileobj)
            _kill_group(key.data)

    def _accept(self) -> None:
        client, _ = self.listener.accept()
        client.settimeout(5)
        descriptors: list[int] = []
        try:
            if not is_own_user(client):
                raise PermissionError("a client of another user")
            message, descriptors, *_ = socket.recv_fds(client, 1024, 3)
            request, key = message[:1], message[1:]
            if request == ADOPT:
                self._belong_to(client)
            elif request == INHERIT:
                self._hand_over(key, client)
            else:
                channel, output, *memory = descriptors
                pid = self._fork(client, channel, output, *memory)
                if memory:
                    self._forget(key)
                    self.memories[key] = _Lent(descriptors.pop(), pid)
        except (OSError, ValueError) as error:
            print(f"A client was not served: {error}", file=sys.stderr)
        if client not in self.clients.values():
            client.close()
        for descriptor in descriptors:
            os.close(descriptor)

    def _hand_over(self, key: bytes, heir: socket.socket) -> None:
        if lent := self.memories.get(key):
            if lent.child:  # or two would write to it
                _kill_group(lent.child)
            socket.send_fds(heir, [INHERIT], [lent.descriptor])
            self._forget(key)

    def _forget(self, key: bytes) -> None:
        if lent := self.memories.pop(key, None):
            os.close(lent.descriptor)

    def _belong_to(self, owner: socket.socket) -> None:
        if self.owned:
            self.selector.unregister(OWNER)
        os.dup2(owner.fileno(), OWNER)
        owner.close()
        self.selector.register(OWNER, selectors.EVENT_READ)
        self.owned = True
        self._greet_owner()

    def _greet_owner(self) -> None:
        self._renew_spare()  # it must have the same owner
        with suppress(OSError):
            os.write(OWNER, b"%d\n" % os.getpid())

    def _renew_spare(self) -> None:
        """By way of a process that ends at once, so that all of a server's children are tasks."""
        self._dismiss_spare()
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                between = os.fork()
            except OSError as error:
                print(f"The fork server has no spare: {error}", file=sys.stderr)
                ours.close()
                return
            if between == 0:
                ours.close()
                self._become_spare(theirs)
        self.spare = ours
        self.selector.register(ours, selectors.EVENT_READ)
        if os.waitpid(between, 0)[1]:
            self._dismiss_spare()

    def _become_spare(self, line: socket.socket) -> NoReturn:
        """It shares this process's pages, and takes over if this one ends without a word."""
        try:
            self._let_go()
            if os.fork() or line.recv(1):
                os._exit(0)
        except OSError:
            os._exit(1)
        raise _TakeOverError

    def _dismiss_spare(self) -> None:
        if self.spare:
            self.selector.unregister(self.spare)
            with self.spare, suppress(OSError):
                self.spare.sendall(b".")
            self.spare = None

    def _let_go(self) -> None:
        """After a fork: what only the server may hold, or its end would go unnoticed."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for inherited in filter(None, (self.spare, self.signals, self.wakeup)):
            inherited.close()
        for client in self.clients.values():
            client.close()
        for key in list(self.memories):
            self._forget(key)

    def _fork(self, client: socket.socket, channel: int, output: int, *memory: int) -> int:
        server, pid = os.getpid(), os.fork()
        self.clients[pid] = client
        if pid == 0:
            self._become_child(server, output, [channel, *memory])
        with suppress(OSError):  # both sides set it, since either may run first
            os.setpgid(pid, pid)
        self.selector.register(client, selectors.EVENT_READ, pid)
        _tell(client, pid)
        return pid

    def _become_child(self, server: int, output: int, passed: list[int]) -> NoReturn:
        try:
            os.setpgid(0, 0)
            die_with_parent()
            if os.getppid() != server:
                os._exit(1)
            self._let_go()
            self.listener.close()
            os.dup2(os.open(os.devnull, os.O_RDONLY), OWNER)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            die_first_without_memory()
            if not self.warm:
                for descriptor in passed:
                    os.set_inheritable(descriptor, True)
                os.execv(sys.executable, [sys.executable, "-Pum", task.__name__, *map(str, passed)])
            task.run(*passed)
        finally:
            traceback.print_exc()
            os._exit(1)

    def _reap(self) -> None:
        # The group is killed before its leader is reaped, while the id cannot be reused.
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        while self.clients and (ended := os.waitid(os.P_ALL, 0, flags)):
            _kill_group(ended.si_pid)
            status = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
            if client := self.clients.pop(ended.si_pid, None):
                with suppress(KeyError):
                    self.selector.unregister(client)
                with client:
                    is_alive = _tell(client, status)
                until = 0 if is_alive else time.monotonic() + HEIR_S
                for key, lent in self.memories.items():
                    if lent.child == ended.si_pid:
                        self.memories[key] = _Lent(lent.descriptor, None, until)


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _tell(client: socket.socket, number: int) -> bool:
    """Returns whether the client is still there."""
    with suppress(OSError):
        client.sendall(b"%d\n" % number)
        return True
    return False


if __name__ == "__main__":
    listener, warm = socket.socket(fileno=int(sys.argv[1])), preload(sys.argv[2])
    if not warm:
        print("This process cannot be forked, so each task starts a fresh interpreter.")
    while True:
        with suppress(_TakeOverError):
            Server(listener, warm).serve()
            os._exit(0)  # unloading torch takes a second
