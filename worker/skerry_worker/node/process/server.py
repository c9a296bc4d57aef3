"""The fork server. It has one thread, so that forking is safe.

A client connects and passes two descriptors: the child's channel and its output. The server
answers with two lines, the child's pid and later its exit status. If the client hangs up first,
for whatever reason, the child's process group is killed.
"""

import ctypes
import gc
import importlib
import os
import selectors
import signal
import socket
import struct
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from skerry_worker.node.process import task

PR_SET_PDEATHSIG = 1
CUDA_ERROR_NOT_INITIALIZED = 3


def cuda_is_initialised() -> bool:
    """Whether anything has called `cuInit`, after which a forked child cannot use a GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_ERROR_NOT_INITIALIZED


def preload(module: str) -> bool:
    """Returns whether children can go on from this process's state."""
    gc.disable()  # imports leave little garbage, and looking for it slows them
    try:
        importlib.import_module(module).preload()
    except Exception:
        traceback.print_exc()  # a fresh child meets it again, and reports it to its job
        return False
    finally:
        gc.freeze()  # or each child's collector would copy every page
        gc.enable()
    return not cuda_is_initialised()


class Server:
    def __init__(self, listener: socket.socket, warm: bool) -> None:
        self.listener = listener
        self.warm = warm
        self.clients: dict[int, socket.socket] = {}
        self.selector = selectors.PollSelector()
        self.signals, self.wakeup = socket.socketpair()

    def serve(self) -> None:
        """Returns once the owner has closed standard input, and the last child has ended."""
        self.wakeup.setblocking(False)
        signal.set_wakeup_fd(self.wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for source in (sys.stdin, self.listener, self.signals):
            self.selector.register(source, selectors.EVENT_READ)
        owned = True
        while owned or self.clients:
            key, _ = self.selector.select()[0]
            if key.fileobj is sys.stdin:
                self.selector.unregister(sys.stdin)
                owned = False
            elif key.fileobj is self.listener:
                self._accept()
            elif key.fileobj is self.signals:
                self.signals.recv(4096)
                self._reap()
            else:
                self.selector.unregister(key.fileobj)
                _kill_group(key.data)

    def _accept(self) -> None:
        client, _ = self.listener.accept()
        client.settimeout(5)
        descriptors: list[int] = []
        try:
            # An abstract socket has no file permissions to keep other users out.
            credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", credentials)[1] != os.geteuid():
                raise PermissionError("a client of another user")
            descriptors = socket.recv_fds(client, 1, 2)[1]
            channel, output = descriptors
            server, pid = os.getpid(), os.fork()
        except (OSError, ValueError) as error:
            print(f"No child was started: {error}", file=sys.stderr)
            client.close()
        else:
            if pid == 0:
                client.close()
                self._become_child(server, channel, output)
            with suppress(OSError):  # both sides set it, since either may run first
                os.setpgid(pid, pid)
            self.clients[pid] = client
            self.selector.register(client, selectors.EVENT_READ, pid)
            _tell(client, pid)
        for descriptor in descriptors:
            os.close(descriptor)

    def _become_child(self, server: int, channel: int, output: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != server:
                os._exit(1)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (self.listener, self.signals, self.wakeup, *self.clients.values()):
                inherited.close()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            if not self.warm:
                os.set_inheritable(channel, True)
                command = [sys.executable, "-Pum", task.__name__, str(channel)]
                os.execv(sys.executable, command)
            task.run(channel)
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
                _tell(client, status)
                client.close()


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _tell(client: socket.socket, number: int) -> None:
    with suppress(OSError):
        client.sendall(b"%d\n" % number)


if __name__ == "__main__":
    server = Server(socket.socket(fileno=int(sys.argv[1])), warm=preload(sys.argv[2]))
    if not server.warm:
        print("This process cannot be forked, so each task starts a fresh interpreter.")
    server.serve()
    os._exit(0)  # unloading torch takes a second
