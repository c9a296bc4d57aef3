"""A port whose server runs only while it has visitors."""

import selectors
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress


class Door:
    """Relays each connection to `inner`, where `start` makes a server listen until `stop`."""

    def __init__(
        self,
        listener: socket.socket,
        inner: tuple[str, int],
        start: Callable[[], None],
        stop: Callable[[], None],
        idle_s: float,
    ) -> None:
        self._listener, self._inner = listener, inner
        self._start, self._stop = start, stop
        self._idle_s = idle_s
        self._visits: list[threading.Thread] = []

    def keep(self) -> None:
        """Returns once the listener is shut down."""
        self._listener.settimeout(self._idle_s)
        running = False
        while True:
            self._visits = [visit for visit in self._visits if visit.is_alive()]
            try:
                visitor, _ = self._listener.accept()
            except TimeoutError:
                if running and not self._visits:
                    self._stop()
                    running = False
                continue
            except ConnectionError:
                continue
            except OSError:
                return
            try:
                if not running:
                    self._start()
                    running = True
            except Exception:  # the next visitor tries again
                traceback.print_exc()
                self._stop()
                visitor.close()
                continue
            self._visits.append(threading.Thread(target=self._relay, args=[visitor], daemon=True))
            self._visits[-1].start()

    def _relay(self, visitor: socket.socket) -> None:
        with (
            visitor,
            suppress(OSError),
            socket.create_connection(self._inner) as server,
            selectors.DefaultSelector() as selector,
        ):
            for source, target in (visitor, server), (server, visitor):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(source, selectors.EVENT_READ, (source, target))
            while server in selector.get_map():
                for key, _ in selector.select():
                    source, target = key.data
                    if data := source.recv(1 << 16):
                        target.sendall(data)
                    else:
                        selector.unregister(source)
                        target.shutdown(socket.SHUT_WR)
