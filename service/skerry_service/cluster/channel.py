"""Calls to the driver process.

Ray's client is one per process, takes over signals, blocks without limit while the head is away,
and then ends its process. So it runs in a process of its own, which the server can outlive.
"""

import itertools
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from skerry_service.cluster.reports import ClusterError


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

    def call(self, timeout: float, method: str, *arguments: Any) -> Any:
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
