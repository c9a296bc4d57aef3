"""Putting the service together, and taking it apart in the opposite order."""

import logging
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn
from sqlalchemy import URL

from skerry_service.admission import Admission
from skerry_service.api import create_app
from skerry_service.cluster import Cluster, ClusterError
from skerry_service.errors import StartError
from skerry_service.feed import Feed
from skerry_service.home import make_home, read_token
from skerry_service.scheduling.scheduler import Scheduler
from skerry_service.service import Service
from skerry_service.sources import Sources
from skerry_service.storage import Storage
from skerry_service.store import Store, open_database
from skerry_service.store.lease import file_lease

__all__ = ["Server", "StartError", "embedded", "serve"]

_HTTP_START_S = 30
_HTTP_DRAIN_S = 5
_LEASE_CHECK_S = 2


@dataclass(frozen=True)
class Server:
    url: str
    token: str
    service: Service
    renew_lease: Callable[[], bool]


def serve(
    *,
    home: Path,
    host: str = "127.0.0.1",
    port: int = 8470,
    ray_address: str | None = None,
    slots: int | None = None,
    database: str | None = None,
    storage: str | None = None,
    data_roots: Iterable[Path] = (),
) -> None:
    """Run until SIGINT or SIGTERM."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    with ExitStack() as stack:
        signalled = threading.Event()
        _note_signals(signalled)
        server = stack.enter_context(
            _running(home, host, port, ray_address, slots, database, storage, data_roots)
        )
        _note_signals(signalled)  # again: connecting to Ray replaces the handler of SIGTERM
        print(f"Skerry is serving at {server.url}", flush=True)
        print(f"Its token is in {home / 'token'}", flush=True)
        if dashboard := server.service.cluster.info().dashboard_url:
            print(f"Ray's dashboard is at {dashboard}", flush=True)
        while not signalled.wait(_LEASE_CHECK_S):
            if not server.renew_lease():
                raise StartError("Another server has taken the database's lease. This one stops.")


@contextmanager
def embedded(
    *, slots: int | None = None, data_roots: Iterable[Path] = (), home: Path | None = None
) -> Iterator[Server]:
    """A server in this process, on a free port, with its own Ray. By default it leaves no file."""
    with ExitStack() as stack:
        home = home or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="skerry-")))
        yield stack.enter_context(
            _running(home, "127.0.0.1", 0, None, slots, None, None, data_roots)
        )


@contextmanager
def _running(
    home: Path,
    host: str,
    port: int,
    ray_address: str | None,
    slots: int | None,
    database_url: str | None,
    storage_uri: str | None,
    data_roots: Iterable[Path],
) -> Iterator[Server]:
    if ray_address and slots is not None:
        raise StartError("--slots sizes Skerry's own Ray. With --ray-address, leave it out.")
    home, roots = make_home(home), [_data_root(root) for root in data_roots]
    with ExitStack() as stack:
        # What can be refused quickly comes before Ray, which takes seconds to start.
        url = database_url or URL.create("sqlite", database=str(home / "skerry.db"))
        database = stack.enter_context(open_database(url))
        stack.enter_context(file_lease(home / "server.lease", str(home), "SKERRY_HOME"))
        token = read_token(home)
        storage = Storage(storage_uri or str(home / "storage"))
        listener = stack.enter_context(_bind(host, port))

        cluster = _cluster(home, storage, ray_address, slots)
        stack.callback(cluster.close)
        feed = Feed()
        store = Store(database.engine, feed.publish)
        scheduler = Scheduler(store, cluster)
        scheduler.start()
        stack.callback(scheduler.stop, end_jobs=ray_address is None)
        admission = Admission(cluster, Sources(storage, roots))
        service = Service(store, feed, storage, cluster, admission, scheduler)
        stack.enter_context(_http(service, token, listener))

        address = f"[{host}]" if ":" in host else host
        port = listener.getsockname()[1]
        yield Server(f"http://{address}:{port}", token, service, database.renew_lease)


def _data_root(root: Path) -> Path:
    real = Path(os.path.realpath(Path(root).expanduser()))
    if not real.is_dir():
        raise StartError(f"--data-root: {root} is not a folder.")
    return real


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise StartError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from None
    # Connections inherit this. Without it a small reply can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _cluster(home: Path, storage: Storage, address: str | None, slots: int | None) -> Cluster:
    try:
        if address:
            return Cluster.join(address, storage.uri, home)
        return Cluster.start(home, slots or max(4, os.cpu_count() or 1), storage.uri)
    except ClusterError as error:
        raise StartError(str(error)) from None


@contextmanager
def _http(service: Service, token: str, listener: socket.socket) -> Iterator[None]:
    """Uvicorn on a thread, where it leaves signals to whoever owns the process."""
    config = uvicorn.Config(
        create_app(service, token),
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=_HTTP_DRAIN_S,
    )
    http = uvicorn.Server(config)
    thread = threading.Thread(target=http.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        deadline = time.monotonic() + _HTTP_START_S
        while not http.started:
            if not thread.is_alive() or time.monotonic() > deadline:
                raise StartError("The HTTP server did not start. Its error is above.")
            time.sleep(0.01)
        yield
    finally:
        http.should_exit = True
        service.feed.close()
        thread.join(2 * _HTTP_DRAIN_S)


def _note_signals(signalled: threading.Event) -> None:
    """Note signals rather than raise them, so that none interrupts a start or a clean-up."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: signalled.set())
