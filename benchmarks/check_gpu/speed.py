"""A Llama of 1.1B parameters: its memory beside the rehearsal, its speed beside transformers."""

import json
import time
from functools import cache, partial
from itertools import pairwise
from statistics import median

import torch

from benchmarks import peers
from benchmarks.entrants import bare, peer
from benchmarks.race import race
from benchmarks.workload import LLAMA_1B, LLAMA_500K, Workload
from skerry import JobSpec
from skerry.cluster import Node
from skerry.messages.tasks import Probe, Rehearse
from skerry_service import planning
from skerry_service.planning.hardware import DEFAULTS
from skerry_worker import tasks
from skerry_worker.runtime.training.loop import start
from tests.runtime.lab import run_ranks, training

TARGET = 1.3
MEMORY_GAP = 0.1


def memory(bench):
    rehearsal = _job(bench, as_gpu=True)
    rehearsed = bench.apart(tasks.run, rehearsal)
    planned = rehearsal.plan.memory_per_rank_bytes - DEFAULTS["cuda"].runtime_bytes
    job = _job(bench)
    job.spec.model.tokenizer = "bytes"  # for the token that ends a document
    job.spec.data.train = str(_short_documents(workload := _workload(bench)))
    job = training(job.spec, job.plan, job.storage, bench.folder / "none")
    real, besides, step_s = run_ranks(job, _measured).results[0]
    found = f"Packed documents: {_speed(workload, job, step_s)}. "
    found += f"Tensors: {rehearsed / 1e9:.3g} GB rehearsed, {planned / 1e9:.3g} GB planned"
    if not bench.gpus:
        return f"{found}."
    found += f", {real / 1e9:.3g} GB real. All else: {besides / 1e9:.2g} GB."
    assert abs(rehearsed / real - 1) < MEMORY_GAP, found
    return found


def eager(bench):
    found, ratio = _contest(bench, compiles=False, rounds=2 if bench.gpus else 1)
    return found + f" That is short of {TARGET}x." * bool(bench.gpus and ratio < TARGET)


def compiled(bench):
    """On CPUs only the peer is traced, and nothing is compiled."""
    return _contest(bench, compiles=True, rounds=1)[0]


def _contest(bench, compiles, rounds):
    workload, job = _workload(bench), _job(bench, compile=compiles and bool(bench.gpus))
    stock = peers.compiled if compiles else peers.Step
    entrants = {
        "Skerry": partial(bare, job.spec, job.plan, workload),
        "transformers": partial(peer, stock, workload, [None], bench.device),
    }
    # On GPUs the two round differently, and drift apart. Their first losses must agree.
    records = race(entrants, rounds, tolerance=3e-2 if bench.gpus else None, compared_steps=3)
    figures = [f"{name} {_speed(workload, job, r['step_s'])}" for name, r in records.items()]
    ratio = records["transformers"]["step_s"] / records["Skerry"]["step_s"]
    return f"{', '.join(figures)}: {ratio:.2f}x.", ratio


def _speed(workload, job, step_s):
    speed, ideal_s = workload.batch * workload.seq_len / step_s, job.plan.ideal_step_s
    return f"{speed:,.0f} tokens/s" + (f" (MFU {ideal_s / step_s:.1%})" if ideal_s else "")


def _short_documents(workload):
    """The same tokens, as eight documents a sample."""
    rows = workload.batches().view(-1, workload.seq_len // 8).tolist()
    path = workload.folder / "short.jsonl"
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path


@cache
def _workload(bench):
    """As many tokens a step as the stock loop has room for."""
    if not bench.gpus:
        return Workload(bench.folder / "llama", 3, 2, 32).write(LLAMA_500K)
    room = bench.gpu[1]
    batch, seq_len = (4, 2048) if room > 70e9 else (2, 2048) if room > 40e9 else (1, 512)
    return Workload(bench.folder / "llama", 12, batch, seq_len).write(LLAMA_1B, torch.bfloat16)


def _job(bench, as_gpu=False, **train):
    workload, (name, room) = _workload(bench), bench.gpu
    train = {"device_microbatch_size": workload.batch, **train}
    spec = JobSpec.parse(workload.spec(train=train, checkpoint={"every": None}))
    storage = str(workload.folder / "storage")
    kind = "gpus" if bench.gpus or as_gpu else "cpus"
    devices = {kind: 1, f"free_{kind}": 1, "gpu_name": name, "gpu_memory_bytes": room}
    shape = tasks.run(Probe(spec=spec, storage=storage))
    plan = planning.plan(spec, shape, [Node(id="here", address="127.0.0.1", **devices)])
    return Rehearse(spec=spec, storage=storage, plan=plan)


def _measured(request, emit):
    """The peak of tensors, all else that the GPU holds, and a step's seconds."""
    loop = start(request, emit)
    ends = []
    for step in range(1, loop.steps + 1):
        loop.step(step)
        ends.append(time.perf_counter())
    tensors = loop.mesh.backend.peak_memory()
    free, total = torch.cuda.mem_get_info() if loop.mesh.device.type == "cuda" else (0, tensors)
    return tensors, total - free - tensors, median(b - a for a, b in pairwise(ends))
