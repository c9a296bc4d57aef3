"""TCP between two nodes, on chosen interfaces: is there a link, and how fast is it?"""

import secrets
import socket
import struct
import threading
import time
from contextlib import suppress

from skerry.messages.nodes import Endpoint, Reach

CONNECT_S = 4.0
SETTLE_S = 0.3
"""Left out of a measurement: slow start, and the burst that a shaper lets through unshaped."""
MEASURE_S = 0.7
CHUNK = 1 << 20


class Responder:
    """For callers who know its key, answers `p` with `p`, and `s` with a stream of zeros."""

    def __init__(self, address: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family)
        self._key = secrets.token_bytes(16)
        self.endpoint = Endpoint(address, self._listener.getsockname()[1], self._key)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            with suppress(ConnectionError):
                caller, _ = self._listener.accept()
                threading.Thread(target=self._answer, args=[caller], daemon=True).start()

    def _answer(self, caller: socket.socket) -> None:
        with caller, suppress(OSError):
            caller.settimeout(CONNECT_S)
            if not secrets.compare_digest(caller.recv(len(self._key)), self._key):
                return
            caller.sendall(b"p")
            while (command := caller.recv(1)) == b"p":
                caller.sendall(b"p")
            zeros = bytes(CHUNK if command == b"s" else 0)
            while zeros:  # until the caller hangs up
                caller.sendall(zeros)


def measure(source: str | None, target: Endpoint, speed: bool) -> Reach:
    address, port, key = target
    try:
        origin = (source, 0) if source else None
        with socket.create_connection((address, port), CONNECT_S, origin) as link:
            if not key:
                return Reach()
            trips = [_round_trip(link, message) for message in [key, *[b"p"] * (4 * speed)]]
            return Reach(None, min(trips) / 2, _throughput(link) if speed else 0)
    except OSError as error:
        return Reach((error.strerror or str(error)).lower())


def _round_trip(link: socket.socket, message: bytes) -> float:
    start = time.perf_counter()
    link.sendall(message)
    if link.recv(1) != b"p":
        raise ConnectionError("another host answered at that address")
    return time.perf_counter() - start


def _throughput(link: socket.socket) -> float:
    # Closing with a reset drops what the sender still holds, and frees the link at once.
    link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    link.sendall(b"s")
    buffer = bytearray(CHUNK)

    def receive(seconds: float) -> float:
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            if not (size := link.recv_into(buffer, CHUNK, socket.MSG_TRUNC)):  # counts, no copy
                raise ConnectionError("the stream ended early")
            count += size
        return count / elapsed

    receive(SETTLE_S)
    return receive(MEASURE_S)
