"""Launching and following jobs of the scripted tasks."""

import json
import uuid
from pathlib import Path

import psutil

from skerry.messages.tasks import Reported
from skerry.plan import Degrees, Group, Plan, Rank
from skerry.rules.restarts import Restarts
from skerry.spec import JobSpec
from skerry_service.cluster.logs import read_logs
from tests.cluster.samples import carried, carrying
from tests.service.process import eventually

ROOT = str(Path(__file__).parents[2])
TASKS = "tests.cluster.scripted"
ENDS = ("succeeded", "failed", "paused", "displaced")


def spec_of(train="/data", **sections):
    model = {"config": {"model_type": "llama"}}
    return JobSpec.parse(
        {"model": model, "data": {"train": train}, "train": {"steps": 3}, **sections}
    )


def plan_on(nodes, device="cpu"):
    """A rank on each entry of `nodes`."""
    ranks = [
        Rank(
            rank=rank,
            node=node.address,
            node_id=node.id,
            block=node.block or "default",
            block_ifname=node.block_ifname,
            socket_ifname=node.socket_ifname,
            data=rank,
            tensor=0,
            pipeline=0,
            sequence=0,
        )
        for rank, node in enumerate(nodes)
    ]
    crosses = len({rank.block for rank in ranks}) > 1
    everyone = list(range(len(nodes)))
    return Plan(
        parallel=Degrees(data=len(nodes)),
        device=device,
        precision="fp32",
        device_microbatch_size=1,
        bucket_cap_mb=1,
        stages=[1],
        ranks=ranks,
        groups=[Group(kind="twin", ranks=everyone, crosses_blocks=crosses, network="Socket")],
        memory_per_rank_bytes=0,
        cross_block_bytes=0,
        step_s=0,
    )


def launch(
    cluster, nodes, script=None, *, device="cpu", job=None, name="trial", attempt=1, **sections
):
    job, spec, plan = job or uuid.uuid4().hex[:12], spec_of(**sections), plan_on(nodes, device)
    restarts = Restarts(spec.recovery.max_restarts)
    cluster.launch(job, name, attempt, spec, plan, carrying(script or {}), restarts, Reported())
    return job


def prepared(cluster, spec=None):
    """What the scripted preparation saw."""
    return carried(cluster.prepare(spec or spec_of()))


def pids_of(cluster, job):
    """Waits until every rank has a process."""

    def started():
        pids = [worker.pid for worker in cluster.poll(job, 0, 0.1).workers]
        return all(pids) and pids

    return eventually(started)


def finish(cluster, job):
    """Returns the job's events, once it has ended and been released."""
    events = []

    def ended():
        events.extend(event for _, event in cluster.poll(job, len(events), 1).events)
        return events and (events[-1].get("state") or events[-1]["type"]) in ENDS

    try:
        eventually(ended, 120)
    finally:
        cluster.release(job)
    return events


def seen_by(storage, job, rank):
    """What the scripted rank printed first: its rendezvous and its environment."""
    return json.loads(read_logs(storage, job, rank, None, 1).items[0].text)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
