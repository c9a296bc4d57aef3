"""The real API and store under a path prefix, with no Ray: the caller scripts the jobs' events."""

import math
import random
import socket
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

from skerry.access import Limits
from skerry.cluster import Block, ClusterInfo
from skerry.job import JobState
from skerry.messages.child import Line
from skerry.rules.checkpoints import COMMITTED
from skerry.spec import JobSpec
from skerry_service.admission import Admission
from skerry_service.api import create_app
from skerry_service.cluster import ClusterError
from skerry_service.cluster.links import Links
from skerry_service.cluster.logs import logs_folder
from skerry_service.feed import Feed
from skerry_service.models.copies import Copies
from skerry_service.planning import plan
from skerry_service.scheduling.roster import Roster
from skerry_service.service import Service
from skerry_service.sources import Sources
from skerry_service.storage import Storage
from skerry_service.store import Store, open_database
from skerry_service.store.tokens import new_secret
from skerry_worker.node.process.logs import LogWriter
from tests.planning.cases import SMALL, cluster, job
from tests.service.process import eventually
from tests.service.records import RUNNING, reports, step

PREFIX = "/lab/skerry"
NODES = cluster([8, (3, 8)], [(0, 8)], gpu_gib=80, host_gib=1024)
CLUSTER = ClusterInfo(
    nodes=NODES,
    blocks=[
        Block(name="b0", nodes=["n0", "n1"], gpus=16, free_gpus=11),
        Block(name="b1", nodes=["n2"], gpus=8),
    ],
    gpus=24,
    free_gpus=11,
    dashboard_url="https://ray.example",
)


def noisy_steps(first, last):
    """Steps whose numbers have as many digits as real ones."""
    draw = random.Random(first).uniform
    for number in range(first, last + 1):
        parts = {"data_s": 0.01, "compute_s": 0.4, "comm_wait_s": 0.1, "update_s": 0.03}
        times = {name: seconds * draw(0.9, 1.1) for name, seconds in parts.items()}
        yield step(number, loss=2 + 6 / math.sqrt(1 + number / 300) + draw(0, 0.3)) | {
            **times,
            "step_s": sum(times.values()),
            "tokens_per_s": 2**16 / sum(times.values()),
            "grad_norm": draw(0.5, 1.5),
            "lr": 3e-4 / math.sqrt(number),
            "mfu": draw(0.4, 0.45),
            "in_block_bytes": 2**33,
            "cross_block_bytes": 2**30,
            "peak_memory_bytes": 2**36,
        }


class Script:
    """Stands where the scheduler and the supervisors would."""

    def __init__(self, store):
        self.store = store

    def queue(self, name=None, reason="Waiting.", owner="admin", **sections):
        spec = job({"data": 2, "tensor": 2}, train={"steps": 200_000}, name=name, **sections)
        return self.store.create(spec, reason, owner=owner).id

    def place(self, job_id, blocks=([2], [2])):
        tensor, ranks = blocks[0][0], sum(map(sum, blocks))
        spec = job({"data": ranks // tensor, "tensor": tensor}, network={"socket_ifname": "eth0"})
        placed = plan(spec, SMALL, cluster(*blocks, gpu_gib=80))
        self.store.start(job_id, placed.model_copy(update={"warnings": []}))

    def start(self, job_id, *blocks):
        self.place(job_id, *blocks)
        self.tell(job_id, RUNNING)
        return job_id

    def run(self, name=None, **options):
        return self.start(self.queue(name, **options))

    def tell(self, job_id, *events):
        found = self.store.get(job_id)
        self.store.relay(job_id, found.supervisor, reports(enumerate(events, found.relayed + 1)))

    def stop(self, job_id, state=JobState.CANCELLED, reason=None):
        self.store.head_for(job_id, state, reason)
        self.store.settle(job_id)

    def resume(self, job_id):
        self.store.resume(job_id, JobSpec.parse(self.store.get(job_id).spec), "Resumed elsewhere.")


class Stage(Script):
    def __init__(self, folder, engine, limits):
        self.feed, self._limits = Feed(), limits
        super().__init__(Store(engine, self.feed.publish))
        self.storage, self.token, self.port = Storage(str(folder / "storage")), new_secret(), 0
        self.store.tokens.set_home_token(self.token)
        self.ray_is_up, self._aside = True, []

    def print(self, job_id, *lines):
        """Pairs of a rank and a text."""
        log = LogWriter(logs_folder(self.storage.uri, job_id), 1)
        for rank, text in lines:
            log.add(rank, Line(0, text))
        log.flush()

    def save(self, job_id, step, size):
        """A checkpoint of the first attempt, of which only the size can be read."""
        name = f"attempt-1-step-{step}"
        folder = Path(self.storage.uri, "jobs", job_id, "checkpoints", name)
        folder.mkdir(parents=True)
        (folder / COMMITTED).write_bytes(bytes(size))
        self.tell(job_id, {"type": "checkpoint", "step": step})

    def _cluster(self):
        if not self.ray_is_up:
            raise ClusterError("The connection to Ray was lost.")
        by_address = {node.address: node for node in NODES}
        out = [
            each.model_copy(update={"node": by_address.pop(each.address)}) for each in self._aside
        ]
        ids = [node.id for node in by_address.values()]
        blocks = [
            block.model_copy(update={"nodes": [each for each in block.nodes if each in ids]})
            for block in CLUSTER.blocks
        ]
        changes = {"nodes": list(by_address.values()), "blocks": blocks, "out_of_service": out}
        return CLUSTER.model_copy(update=changes)

    def _set_aside(self, entries):
        self._aside = entries

    def listen(self):
        links = Links("https://ray.example")
        nodes = SimpleNamespace(info=self._cluster, set_aside=self._set_aside, links=links)
        self.roster = Roster(self.store, nodes, time.time, lambda: None)
        scheduler = SimpleNamespace(roster=self.roster, resizing_jobs=set())
        copies = Copies(self.store, self.storage.uri, nodes)
        admission = Admission(nodes, Sources(self.storage, [Path("/")]))
        service = Service(
            self.store, self.feed, self.storage, nodes, admission, scheduler, self._limits, copies
        )
        app = Starlette(routes=[Mount(PREFIX, create_app(service))])
        listener = socket.create_server(("127.0.0.1", self.port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port, self.feed.closed = listener.getsockname()[1], False
        self.url = f"http://127.0.0.1:{self.port}{PREFIX}"
        config = uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=5)
        self._http = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._http.run, args=([listener],), daemon=True)
        self._thread.start()
        eventually(lambda: self._http.started)

    def hang_up(self):
        self._http.should_exit = True
        self.feed.close()
        self._thread.join(30)


@contextmanager
def staged(folder, **limits):
    """Its `api` is a client of /v1 with the admin's token, like that of a `ServerProcess`."""
    with open_database(f"sqlite:///{folder}/skerry.db") as database:
        stage = Stage(folder, database.engine, Limits(**limits))
        stage.listen()
        headers = {"Authorization": f"Bearer {stage.token}"}
        stage.api = httpx.Client(
            base_url=f"{stage.url}/v1", headers=headers, timeout=60, trust_env=False
        )
        try:
            yield stage
        finally:
            stage.api.close()
            stage.hang_up()
