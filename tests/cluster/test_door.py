import socket
import socketserver
import threading

import pytest

from skerry_service.cluster.door import Door
from tests.service.process import eventually


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read())


@pytest.fixture
def door():
    """Its address, what it has done to its server, and the faults that starts are to meet."""
    story, faults = [], []

    def start():
        story.append("start")
        if faults:
            raise faults.pop()

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo) as server,
    ):
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        door = Door(listener, server.server_address, start, lambda: story.append("stop"), 0.05)
        (keeper := threading.Thread(target=door.keep)).start()
        yield listener.getsockname(), story, faults
        server.shutdown()
        listener.shutdown(socket.SHUT_RDWR)
        keeper.join()


def answer(visitor, message):
    with visitor, visitor.makefile("rb") as reply:
        visitor.sendall(message)
        visitor.shutdown(socket.SHUT_WR)
        return reply.read()


def test_the_server_runs_from_the_first_visitor_until_the_last_has_left(door):
    address, story, _ = door
    assert story == []
    lingering = socket.create_connection(address)
    assert answer(socket.create_connection(address), b"x" * 10**6) == b"x" * 10**6
    assert story == ["start"]
    assert answer(lingering, b"late") == b"late"
    eventually(lambda: story == ["start", "stop"])
    assert answer(socket.create_connection(address), b"again") == b"again"
    assert story[2] == "start"


def test_a_failed_start_turns_one_visitor_away_and_the_next_tries_again(door):
    address, story, faults = door
    faults.append(RuntimeError("no memory"))
    with socket.create_connection(address) as visitor:
        assert visitor.recv(1) == b""
    assert answer(socket.create_connection(address), b"now") == b"now"
    assert story[:3] == ["start", "stop", "start"]
