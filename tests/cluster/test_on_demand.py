import socket
import socketserver
import threading
from http.server import ThreadingHTTPServer

import pytest

from skerry_service.cluster.on_demand import OnDemandProxy
from tests.service.process import eventually


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read())


class Inner:
    """The server behind the door. It notes what is done to it, and starts with the given faults."""

    def __init__(self, address):
        self.address, self.story, self.faults, self.server = address, [], [], None

    def start(self):
        self.story.append("start")
        if self.faults:
            raise self.faults.pop()
        self.server = ThreadingHTTPServer(self.address, Echo)
        threading.Thread(target=self.server.serve_forever, args=[0.01]).start()

    def stop(self):
        self.die()
        self.story.append("stop")

    def die(self):
        if server := self.server:
            self.server = None
            server.shutdown()
            server.server_close()


@pytest.fixture
def door():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        inner = Inner(reserved.getsockname())
        door = OnDemandProxy(listener, inner.address, inner.start, inner.stop, 0.05)
        (checkpointer := threading.Thread(target=door.keep)).start()
        yield listener.getsockname(), inner
        listener.shutdown(socket.SHUT_RDWR)
        checkpointer.join()
        inner.die()


def answer(visitor, message):
    with visitor, visitor.makefile("rb") as reply:
        visitor.sendall(message)
        visitor.shutdown(socket.SHUT_WR)
        return reply.read()


def test_the_server_runs_from_the_first_visitor_until_the_last_has_left(door):
    address, story = door[0], door[1].story
    assert story == []
    lingering = socket.create_connection(address)
    assert answer(socket.create_connection(address), b"x" * 10**6) == b"x" * 10**6
    assert story == ["start"]
    assert answer(lingering, b"late") == b"late"
    eventually(lambda: story == ["start", "stop"])
    assert answer(socket.create_connection(address), b"again") == b"again"
    assert story[2] == "start"


def test_a_failed_start_turns_one_visitor_away_and_the_next_tries_again(door):
    address, inner = door
    inner.faults.append(RuntimeError("no memory"))
    with socket.create_connection(address) as visitor:
        assert visitor.recv(1) == b""
    assert answer(socket.create_connection(address), b"now") == b"now"
    assert inner.story[:3] == ["start", "stop", "start"]


def test_a_server_that_has_died_starts_again_for_the_next_visitor(door):
    address, inner = door
    with socket.create_connection(address):  # so that the door is never idle
        assert answer(socket.create_connection(address), b"first") == b"first"
        inner.die()
        assert answer(socket.create_connection(address), b"second") == b"second"
        assert inner.story == ["start", "stop", "start"]
