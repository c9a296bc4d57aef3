"""Putting the service together, and taking it apart in the opposite order."""

import glob
import logging
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import uvicorn
from sqlalchemy import URL

from skerry import caches
from skerry.access import Limits
from skerry.messages.tasks import Bounds
from skerry.sdk.settings import DEFAULT_HOST
from skerry.storage import node_cache
from skerry_service.admission import Admission
from skerry_service.api import create_app
from skerry_service.background import every
from skerry_service.cluster import Cluster, ClusterError
from skerry_service.errors import StartError
from skerry_service.feed import Feed
from skerry_service.home import admin_token, database_url, home_lease, make_home
from skerry_service.inventory import FOLDERS
from skerry_service.janitor import Janitor
from skerry_service.models.copies import Copies
from skerry_service.models.references import are_whole
from skerry_service.scheduling import scaling
from skerry_service.scheduling.scheduler import Scheduler
from skerry_service.service import Service
from skerry_service.sources import SCHEMES, Sources
from skerry_service.storage import Storage
from skerry_service.store import Store, open_database
from skerry_service.trackers import Couriers, offer

__all__ = ["Options", "Server", "StartError", "embedded", "serve"]

_HTTP_START_S = 30
_HTTP_DRAIN_S = 5
_CHORES_S, _COPIES_S = 5.0, 60.0
_LEASE_CHECK_S = 2


@dataclass(frozen=True)
class Server:
    url: str
    token: str
    service: Service
    renew_lease: Callable[[], bool]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Those of `skerry serve`."""

    home: Path
    host: str = DEFAULT_HOST
    port: int = 0
    slots: int | None = None
    data_roots: Iterable[Path] = ()
    uris: Sequence[str] = ()
    limits: Limits = field(default_factory=Limits)
    ray_address: str | None = None
    node_groups: Sequence[str] = ()
    database: str | None = None
    database_password_file: Path | None = None
    token_file: Path | None = None
    storage: str | None = None
    webhook: str | None = None
    webhook_secret_file: Path | None = None
    tied: bool = False
    """Whether Skerry's own Ray dies with this process, rather than wait for the next server."""


def serve(options: Options) -> None:
    """Run until SIGINT, SIGTERM or SIGHUP."""
    if options.ray_address and options.slots is not None:
        raise StartError("--slots sizes Skerry's own Ray. With --ray-address, leave it out.")
    if options.node_groups and not options.ray_address:
        raise StartError("--node-group describes an autoscaler's nodes, so it needs --ray-address.")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # Signals are noted rather than raised, so that none interrupts a start or a clean-up.
    signalled = threading.Event()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not under_nohup)):
        signal.signal(number, lambda *_: signalled.set())
    with _running(options) as server:
        print(f"Skerry is serving at {server.url}", flush=True)
        print(f"Its token is in {options.token_file or options.home / 'token'}", flush=True)
        if options.webhook:
            secret = options.webhook_secret_file or options.home / "webhook-secret"
            print(f"Its webhook's secret is in {secret}", flush=True)
        with suppress(ClusterError):
            if dashboard := server.service.cluster.info().dashboard_url:
                print(f"Ray's dashboard is at {dashboard}", flush=True)
        while not signalled.wait(_LEASE_CHECK_S):
            if not server.renew_lease():
                raise StartError("Another server has taken the database's lease. This one stops.")
        jobs = "go on" if options.ray_address else "save and pause first"
        with suppress(OSError):  # its terminal may be gone
            print(f"Stopping. Running jobs {jobs}.", flush=True)


@contextmanager
def embedded(
    *, slots: int | None = None, data_roots: Iterable[Path] = (), home: Path | None = None
) -> Iterator[Server]:
    """A server in this process, on a free port, with its own Ray. By default it leaves no file."""
    with ExitStack() as stack:
        home = home or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="skerry-")))
        options = Options(home=home, slots=slots, data_roots=data_roots, uris=SCHEMES, tied=True)
        yield stack.enter_context(_running(options))


@contextmanager
def _running(options: Options) -> Iterator[Server]:
    home, roots = make_home(options.home), [_data_root(root) for root in options.data_roots]
    uris = [_uri_prefix(uri) for uri in options.uris]
    groups = scaling.node_groups(options.node_groups)
    with ExitStack() as stack:
        # What can be refused quickly comes before Ray, which takes seconds to start.
        caches.given_limit()
        url = database_url(home, options.database, options.database_password_file)
        database = stack.enter_context(open_database(url))
        own_ray = options.ray_address is None
        stack.enter_context(home_lease(home, database.engine.url, own_ray))
        token = admin_token(home, options.token_file)
        wandb = _wandb_folder(options, home)
        offered = offer(home, wandb, options.webhook, options.webhook_secret_file)
        storage = Storage(options.storage or str(home / "storage"))
        listener = stack.enter_context(_bind(options.host, options.port))

        cluster = _cluster(options, home, storage, database.identity)
        stack.callback(cluster.close)
        cluster.node_groups = groups
        feed, janitor = Feed(), Janitor()
        store = Store(database.engine, feed.publish, janitor.hear)
        store.tokens.set_home_token(token)
        # An embedded server has one user, from whom it has nothing to hide.
        private = (
            [] if options.tied else _private_paths(options, home, storage, database.engine.url)
        )
        cluster.bounds = Bounds(list(map(str, roots)), list(map(str, private)))
        admission = Admission(cluster, Sources(storage, roots, uris, private), offered.lacking)
        # They stop after the scheduler, and so send the pauses of its stop too.
        couriers = stack.enter_context(Couriers.to(offered.trackers, store))
        copies = Copies(store, storage.uri, cluster)
        stack.enter_context(every(_COPIES_S, copies.tidy))
        has_models = partial(are_whole, copies)
        scheduler = Scheduler(store, cluster, storage, admission.confine, has_models=has_models)
        scheduler.start()
        stack.callback(lambda: scheduler.stop(pause_jobs=own_ray and database.renew_lease()))
        service = Service(
            store, feed, storage, cluster, admission, scheduler, options.limits, copies, couriers
        )
        stack.enter_context(every(_CHORES_S, store.reserve.top_up, scheduler.token_cache.catch_up))
        stack.enter_context(janitor.serving(service))
        stack.enter_context(_http(service, listener))

        host = f"[{options.host}]" if ":" in options.host else options.host
        port = listener.getsockname()[1]
        yield Server(f"http://{host}:{port}", token, service, database.renew_lease)


def _wandb_folder(options: Options, home: Path) -> Path:
    """An embedded server's home may go with it, and an offline run must stay."""
    return Path(os.getenv("WANDB_DIR") or (Path.cwd() if options.tied else home))


def _private_paths(options: Options, home: Path, storage: Storage, database: URL) -> list[Path]:
    """What no spec may read, even under a data root."""
    ray_token = os.getenv("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token"
    secrets = options.token_file, options.database_password_file, options.webhook_secret_file
    paths = [home / name for name in ("token", "webhook-secret", "ray")]
    paths += [_wandb_folder(options, home) / "wandb", node_cache()]
    paths += map(Path, filter(None, (*secrets, ray_token)))
    if database.drivername == "sqlite":
        paths += [Path(f"{database.database}{suffix}") for suffix in ("", "-wal", "-shm")]
    if "://" not in (folder := storage.uri.removeprefix("file://")):
        paths += [Path(folder, name) for name in FOLDERS]
    return [path.resolve() for path in paths]


def _data_root(root: Path) -> Path:
    real = Path(os.path.realpath(Path(root).expanduser()))
    if not real.is_dir():
        raise StartError(f"--data-root: {root} is not a folder.")
    return real


def _uri_prefix(uri: str) -> str:
    """With a last slash, so that s3://data does not allow s3://data-2."""
    scheme, _, path = uri.partition("://")
    if f"{scheme}://" not in SCHEMES or glob.has_magic(path):
        raise StartError(
            f"--allow-uri: {uri} is not {' or '.join(SCHEMES)}, or a folder such as s3://bucket/data."
        )
    return f"{scheme}://{path.strip('/')}/" if path.strip("/") else f"{scheme}://"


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


def _cluster(options: Options, home: Path, storage: Storage, identity: str) -> Cluster:
    try:
        if options.ray_address:
            return Cluster.join(options.ray_address, storage.uri, home, identity=identity)
        slots = options.slots or max(4, len(os.sched_getaffinity(0)))
        return Cluster.start(home, slots, storage.uri, identity=identity, tied=options.tied)
    except ClusterError as error:
        raise StartError(str(error)) from None


@contextmanager
def _http(service: Service, listener: socket.socket) -> Iterator[None]:
    """Uvicorn on a thread, where it leaves signals to whoever owns the process."""
    config = uvicorn.Config(
        create_app(service),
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
