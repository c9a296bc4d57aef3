"""Messages with made-up figures."""

import json

from skerry.events import StepEvent
from skerry.messages.dataset import Dataset

DATASET = Dataset(
    **dict.fromkeys(["version", "documents", "tokens", "samples", "eval_samples", "steps"], 1),
    **dict.fromkeys(["targets", "cut", "empty"], 0),
    sources=[],
    eval_key=None,
    shuffle_seed=None,
    warnings=[],
)


def step(number, attempt=1, loss=1.0, **figures):
    counts = ["tokens", "in_block_bytes", "cross_block_bytes", "peak_memory_bytes"]
    rates = ["grad_norm", "lr", "step_s", "tokens_per_s", "comm_wait_s"]
    rest = dict.fromkeys(counts + rates, 1) | figures
    return StepEvent(step=number, attempt=attempt, loss=loss, **rest)


def carrying(anything):
    return DATASET.model_copy(update={"warnings": [json.dumps(anything)]})


def carried(dataset):
    return json.loads(dataset.warnings[0])
