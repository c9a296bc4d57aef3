"""Skerry's bare runtime beside DDP and FSDP2 on this machine's GPUs, in bf16. It starts no Ray.

python -m benchmarks.gpus [--ranks N] [--rounds 3] [--peak-tflops T]

With `--device cpu` it trains a small model in fp32, which only shows that it works.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.entrants import bare, peer
from benchmarks.race import compare, race
from benchmarks.workload import LLAMA_1B, LLAMA_4M, Workload
from skerry import JobSpec
from skerry.cluster import Node
from skerry.messages.tasks import Probe
from skerry_service import planning
from skerry_service.planning.gpus import peak_flops
from skerry_worker import tasks

MICROBATCH = 4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peak-tflops", type=float, help="of one device; known for most GPUs")
    options = parser.parse_args()
    if (on_gpu := options.device == "cuda") and torch.cuda.device_count() < options.ranks:
        parser.error(f"torch finds {torch.cuda.device_count()} GPUs, not {options.ranks}")
    listed = peak_flops(torch.cuda.get_device_name()) if on_gpu else None
    peak = 1e12 * options.peak_tflops if options.peak_tflops else listed
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(Path(folder), 8, MICROBATCH * options.ranks, 2048 if on_gpu else 64)
        workload.write(LLAMA_1B if on_gpu else LLAMA_4M)
        records, shape = contest(workload, options.device, options.ranks, options.rounds)
    flops = workload.batch * workload.seq_len * shape.flops_per_token(workload.seq_len)
    for name, record in records.items():
        rate = flops / record["step_s"] / options.ranks
        mfu = f"{rate / peak:.1%}" if peak else "unknown"
        memory = record["peak_memory_bytes"] / 1e9
        print(f"{name:7} {rate / 1e12:.3g} TFLOP/s a device, MFU {mfu}, {memory:.1f} GB at most")


def contest(workload, device, ranks, rounds):
    train = {"device_microbatch_size": MICROBATCH}
    spec = JobSpec.parse(workload.spec(train=train, parallel={"data": ranks}))
    shape = tasks.run(Probe(spec=spec, storage=str(workload.folder)))
    kind = "gpus" if device == "cuda" else "cpus"
    node = Node(id="here", address="127.0.0.1", block="a", **{kind: ranks, f"free_{kind}": ranks})
    plan = planning.plan(spec, shape, [node])
    entrants = {
        "Skerry": partial(bare, spec, plan, workload),
        "DDP": partial(peer, peers.ddp, workload, [None] * ranks, device),
        "FSDP2": partial(peer, peers.fsdp2, workload, [None] * ranks, device),
    }
    records = race(entrants, rounds, tolerance=2e-2 if device == "cuda" else None)
    compare(records, ["Skerry"], ["DDP", "FSDP2"])
    return records, shape


if __name__ == "__main__":
    main()
