"""Contests on this machine alone, through a service with its own Ray."""

import time
from dataclasses import replace
from functools import partial

import psutil

from benchmarks import peers
from benchmarks.entrants import bare, peer, served
from benchmarks.race import compare, race
from skerry import JobSpec

SERVED, BARE = "Skerry", "Skerry's bare runtime"


def data_parallel(client, workload, rounds):
    """Two data-parallel ranks in one block"""
    sections = {"parallel": {"data": 2}}
    spec = JobSpec.parse(workload.spec(**sections))
    plan = client.plan(spec, upload=False).model_dump(mode="json")
    records = race(
        {
            SERVED: partial(served, client, workload, **sections),
            "DDP": partial(peer, peers.ddp, workload, [None] * 2),
            BARE: partial(bare, spec.model_dump(mode="json"), plan, workload),
            "FSDP2": partial(peer, peers.fsdp2, workload, [None] * 2),
        },
        rounds,
    )
    for rival in ("DDP", "FSDP2", BARE):
        compare(records, [SERVED], [rival])
    share = records[BARE]["optimizer_bytes"] / records["DDP"]["optimizer_bytes"]
    print(f"  A rank's optimizer state is {share:.0%} of DDP's.")
    return records


def tensor_parallel(client, workload, rounds):
    """Two tensor-parallel ranks in one block"""
    entrants = {
        SERVED: partial(served, client, workload, parallel={"tensor": 2}),
        "DTensor": partial(peer, peers.dtensor, workload, [None] * 2),
    }
    compare(records := race(entrants, rounds), [SERVED], ["DTensor"])
    return records


def one_worker(client, workload, rounds):
    """SmolLM2-135M on one worker, a sequence of 1,024 tokens a step"""
    smol = replace(workload, folder=workload.folder / "smol", steps=3, batch=1, seq_len=1024)
    smol.write(pretrained="HuggingFaceTB/SmolLM2-135M")
    plain = "Plain transformers loop"
    entrants = {
        SERVED: partial(served, client, smol),
        plain: partial(peer, peers.Step, smol, [None]),
    }
    compare(records := race(entrants, rounds), [SERVED], [plain])
    ours, theirs = (records[name]["peak_memory_bytes"] / 1e9 for name in entrants)
    print(f"  Peak memory is {ours:.2f} GB against {theirs:.2f} GB: {1 - ours / theirs:.0%} less.")
    return records


def service_cost(client, workload, rounds):
    """The CPU time that the service and its Ray take from two ranks

    A difference of 1% in step times is lost in their noise, so this counts it directly.
    """
    idle = _cpu_shares(set())[0]
    job = client.submit(replace(workload, steps=1000).spec(parallel={"data": 2}), upload=False)
    next(event for event in job.events() if event.type == "step")
    others, ranks = _cpu_shares({worker.pid for worker in job.refresh().workers})
    job.cancel().wait()
    print(f"  All but the ranks use {others:.1%} of a core, and {idle:.1%} with no job.")
    print(f"  That is {others / ranks:.2%} of the ranks' time, {(others - idle) / ranks:.2%} net.")
    return {}


def _cpu_shares(rank_pids, seconds=20):
    """The cores that this process's descendants keep busy: the others, and the ranks."""
    processes = psutil.Process().children(recursive=True)

    def used():
        return {p.pid: sum(p.cpu_times()[:2]) for p in processes if p.is_running()}

    before = used()
    time.sleep(seconds)
    shares = {pid: (total - before[pid]) / seconds for pid, total in used().items()}
    ranks = sum(shares[pid] for pid in rank_pids)
    return sum(shares.values()) - ranks, ranks
