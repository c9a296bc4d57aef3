"""A service that lives for one command."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

from skerry.cli.extras import require
from skerry.cli.terminal import waiting
from skerry.sdk.blocking import Client


@contextmanager
def local_service(command: str, workers: int, home: Path | None = None) -> Iterator[Client]:
    """A client of a service with room for `workers`. No signal but SIGKILL leaves a process.

    Without a `home` it leaves no file either.
    """
    require(command, "service", "worker")
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signals.append(signal.SIGHUP)

    def on_signal(handler: Callable[..., None]) -> None:
        for number in signals:
            signal.signal(number, handler)

    def shield_clean_up() -> None:
        on_signal(lambda *_: None)

    def interrupt(*_: object) -> None:
        shield_clean_up()
        raise KeyboardInterrupt

    with ExitStack() as stack:
        for number in signals:
            stack.callback(signal.signal, number, signal.getsignal(number))
        on_signal(interrupt)
        slots = max(workers, os.cpu_count() or 1, 4)
        with waiting("Starting a local service"), redirect_stdout(sys.stderr):
            from skerry_service.server import embedded

            # Only this process has the token, so the service may read whatever its user may.
            service = stack.enter_context(embedded(slots=slots, data_roots=[Path("/")], home=home))
        stack.callback(shield_clean_up)
        yield stack.enter_context(Client(service.url, service.token, reconnect_s=10))
