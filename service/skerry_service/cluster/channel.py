"""Calls to the driver process.

Ray's client is one per process, takes over signals, blocks without limit while the head is away,
and then ends its process. So it runs in a process of its own, which the server can outlive.
"""

import itertools
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from skerry_service.cluster.reports import ClusterError

if TYPE_CHECKING:
    from skerry_service.cluster.driver import Driver


class _Remote:
    """Notes the attributes that lead to a method, and sends its call."""

    def __init__(self, send: Callable[[str, tuple[Any, ...]], Any], path: str = "") -> None:
        self._send, self._path = send, path

    def __getattr__(self, name: str) -> "_Remote":
        return _Remote(self._send, f"{self._path}.{name}".lstrip("."))

    def __call__(self, *arguments: Any) -> Any:
        return self._send(self._path, arguments)


class Channel:
    def __init__(self, environment: Mapping[str, str], log: Path) -> None:
        self._lost = f"The connection to Ray was lost (see {log})."
        self._connection, far = Pipe()
        with far, log.open("a") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", "skerry_service.cluster.driver", str(far.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[far.fileno()],
                env=environment,
                start_new_session=True,  # Ctrl-C is for the server, which may still need Ray
            )
        self.open = True
        self._numbers = itertools.count()
        self._calls: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._listen, daemon=True, name="ray-channel").start()

    def driver(self, timeout: float) -> "Driver":
        """A stand-in, whose methods take their arguments by position."""
        return cast("Driver", _Remote(partial(self._call, timeout)))

    def _call(self, timeout: float, method: str, arguments: tuple[Any, ...]) -> Any:
        answer: Future[Any] = Future()
        with self._lock:
            if not self.open:
                raise ClusterError(self._lost)
            number = next(self._numbers)
            self._calls[number] = answer
            with suppress(OSError):  # the listener fails the call
                self._connection.send((number, method, arguments))
        try:
            return answer.result(timeout)
        except TimeoutError:
            raise ClusterError(f"Ray did not answer in {timeout:g} s.") from None
        finally:
            self._calls.pop(number, None)

    def close(self) -> None:
        self._process.kill()
        self._process.wait(10)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                number, result, error = self._connection.recv()
                if answer := self._calls.pop(number, None):
                    answer.set_exception(error) if error else answer.set_result(result)
        with self._lock:
            self.open = False
            self._connection.close()
        for answer in list(self._calls.values()):
            answer.set_exception(ClusterError(self._lost))
        self.close()
