"""A mixture of experts on two CPU ranks: Skerry against stock transformers under FSDP2.

python -m benchmarks.mixture [--rounds 3] [--batch 8]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.utils import logging

from benchmarks import peers
from benchmarks.entrants import bare, peer
from benchmarks.race import compare, race
from benchmarks.workload import Workload
from skerry import JobSpec
from skerry.cluster import Node
from skerry.messages.tasks import Probe
from skerry_service import planning
from skerry_worker import tasks

MIXTURE_47M = {
    "vocab_size": 4096,
    "hidden_size": 384,
    "moe_intermediate_size": 144,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "router_aux_loss_coef": 0.0,  # since transformers takes that loss over another set of tokens
}
"""Qwen3-30B-A3B's proportions of an expert, and its number of experts for a token."""
IMPLEMENTATIONS = "grouped_mm", "eager"
"""The third that runs on CPUs, `batched_mm`, copies an expert's matrices for each token."""


def stock(implementation, model):
    model.set_experts_implementation(implementation)
    return peers.fsdp2(model)


def skerry(workload, expert):
    parallel = {"data": 2, "expert": expert}
    spec = JobSpec.parse(workload.spec(parallel=parallel, checkpoint={"every": None}))
    shape = tasks.run(Probe(spec=spec, storage=str(workload.folder / "storage")))
    node = Node(id="here", address="127.0.0.1", block="here", cpus=2, free_cpus=2)
    return partial(bare, spec, planning.plan(spec, shape, [node]), workload)


def mixture(folder, rounds, batch):
    logging.disable_progress_bar()
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(Qwen3MoeConfig(**MIXTURE_47M)).save_pretrained(folder / "new")
    workload = Workload(folder, steps=4, batch=batch).write(pretrained=folder / "new")
    ours = {f"Skerry, parallel.expert {n}": skerry(workload, n) for n in (2, 1)}
    theirs = {
        f"FSDP2, {name}": partial(peer, partial(stock, name), workload, [None] * 2)
        for name in IMPLEMENTATIONS
    }
    records = race(ours | theirs, rounds, rivals=[list(theirs)])
    compare(records, ours, theirs)
    for name, record in records.items():
        print(f"  {name}: {record['peak_memory_bytes'] / 1e9:.2f} GB at its peak")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, default=8, help="samples of 256 tokens a step")
    with tempfile.TemporaryDirectory() as temporary:
        mixture(Path(temporary), **vars(parser.parse_args()))
