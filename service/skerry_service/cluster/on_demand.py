"""A port whose server runs only while it has visitors."""

import selectors
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress


class OnDemandProxy:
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
        self._running = False

    def keep(self) -> None:
        """Returns once the listener is shut down."""
        self._listener.settimeout(self._idle_s)
        while True:
            self._visits = [visit for visit in self._visits if visit.is_alive()]
            try:
                visitor, _ = self._listener.accept()
            except TimeoutError:
                if self._running and not self._visits:
                    self._halt()
                continue
            except ConnectionError:
                continue
            except OSError:
                return
            try:
                server = self._reach_server()
            except Exception:  # the next visitor tries again
                traceback.print_exc()
                self._halt()
                visitor.close()
                continue
            visit = threading.Thread(target=self._relay, args=[visitor, server], daemon=True)
            self._visits.append(visit)
            visit.start()

    def _reach_server(self) -> socket.socket:
        if self._running:
            with suppress(ConnectionRefusedError):
                return socket.create_connection(self._inner)
            self._halt()  # it has died
        self._start()
        self._running = True
        return socket.create_connection(self._inner)

    def _halt(self) -> None:
        self._running = False
        self._stop()

    def _relay(self, visitor: socket.socket, server: socket.socket) -> None:
        with visitor, server, suppress(OSError), selectors.DefaultSelector() as selector:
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
