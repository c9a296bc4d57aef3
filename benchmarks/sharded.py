"""`distopt.shard_params` beside FSDP2 in one block, and beside HSDP across two.

python -m benchmarks.sharded [one_block] [large] [two_blocks] [--rounds 3] [--steps 4]

Skerry's runtime and the peers run as plain processes, each on its whole share of a batch at once.
A peer that reshards frees a layer after its forward pass, as Skerry does. One that keeps its layers
gathers half as much, and holds the whole model. `two_blocks` needs root.
"""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.entrants import bare, peer
from benchmarks.race import compare, race
from benchmarks.workload import LLAMA_12M, Workload
from skerry import JobSpec
from skerry.cluster import Node
from skerry.messages.tasks import Probe
from skerry_service import planning
from skerry_worker import tasks
from tests.rigs import blocks

OURS = "Skerry, shard_params"
LLAMA_92M = LLAMA_12M | {
    "vocab_size": 8192,
    "hidden_size": 768,
    "intermediate_size": 2176,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
}


def one_block(workload, rounds, config=LLAMA_12M):
    """Two ranks in one block"""
    node = Node(id="a", address="127.0.0.1", block="a", cpus=2, free_cpus=2)
    contest(workload.write(config), rounds, [node], [None] * 2, "FSDP2", peers.fsdp2)


def large(workload, rounds):
    """The same with 92M parameters and 512 tokens a rank, where the state fills the memory"""
    one_block(replace(workload, batch=4), rounds, LLAMA_92M)


def two_blocks(workload, rounds):
    """Four ranks in two blocks, at 200 Mbit/s"""
    nodes = [
        Node(id=host, address=address, block=host[0], cpus=1, free_cpus=1, socket_ifname="eth0")
        for host, address in blocks.HOSTS.items()
    ]
    with blocks.two_blocks(ray=False) as rig, rig.inside():
        places = [rig.entrance(host) for host in blocks.HOSTS]
        contest(workload.write(), rounds, nodes, places, "HSDP", peers.hsdp, rig.uplink_bytes)


def contest(workload, rounds, nodes, places, name, build, uplink_bytes=None):
    sections = {
        "train": {"device_microbatch_size": workload.batch // len(places)},
        "parallel": {"data": len(places)},
        "distopt": {"shard_params": True},
        "checkpoint": {"every": None},
    }
    spec = JobSpec.parse(workload.spec(**sections))
    shape = tasks.run(Probe(spec=spec, storage=str(workload.folder / "storage")))
    rivals = {
        f"{name}, {way}": partial(peer, partial(build, reshard=reshard), workload, places)
        for way, reshard in (("resharding", True), ("keeping layers", False))
    }
    ours = partial(bare, spec, planning.plan(spec, shape, nodes), workload, places)
    records = race({OURS: ours, **rivals}, rounds, uplink_bytes)
    for rival in rivals:
        compare(records, [OURS], [rival])
        mine, theirs = (records[name]["peak_memory_bytes"] / 1e9 for name in (OURS, rival))
        print(f"  Peak memory: {mine:.2f} GB against {theirs:.2f}.", flush=True)


def main():
    contests = {contest.__name__: contest for contest in (one_block, large, two_blocks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contests", nargs="*", help=f"of {', '.join(contests)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    for name in options.contests or contests:
        print(contests[name].__doc__, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            contests[name](Workload(Path(folder), options.steps), options.rounds)


if __name__ == "__main__":
    main()
