"""Contests on this machine alone, through a service with its own Ray."""

from dataclasses import replace
from functools import partial

from benchmarks import peers
from benchmarks.entrants import bare, peer, served
from benchmarks.race import compare, race
from skerry import JobSpec

SERVED, BARE = "Skerry", "Skerry's bare runtime"


def data_parallel(client, workload, rounds):
    """Two data-parallel ranks in one block"""
    entrants = _served_and_bare(client, workload, parallel={"data": 2})
    for name, build in ("DDP", peers.ddp), ("FSDP2", peers.fsdp2):
        entrants[name] = partial(peer, build, workload, [None] * 2)
    records = race(entrants, rounds)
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
    plain, tuned = "Plain transformers loop", "The same with Skerry's malloc"
    entrants = {
        SERVED: partial(served, client, smol),
        plain: partial(peer, peers.Step, smol, [None], tune_malloc=False),
        tuned: partial(peer, peers.Step, smol, [None]),
    }
    records = race(entrants, rounds)
    for rival in (plain, tuned):
        compare(records, [SERVED], [rival])
        ours, theirs = (records[name]["peak_memory_bytes"] / 1e9 for name in (SERVED, rival))
        print(f"  Peak memory: {ours:.2f} GB against {theirs:.2f}, {1 - ours / theirs:.0%} less.")
    return records


def service_cost(client, workload, rounds):
    """One rank, so that the service has a core of its own"""
    short = replace(workload, steps=13, batch=2)
    records = race(_served_and_bare(client, short), 2 * rounds)
    print(f"  The service adds {records[SERVED]['step_s'] / records[BARE]['step_s'] - 1:.1%}.")
    return records


def _served_and_bare(client, workload, **sections):
    spec = JobSpec.parse(workload.spec(checkpoint={"every": None}, **sections))
    plan = client.plan(spec, upload=False)
    return {
        SERVED: partial(served, client, workload, **sections),
        BARE: partial(bare, spec, plan, workload),
    }
