"""Another objective, exchange or choice of parameters each needs a change in one place."""

import pytest
import torch

from skerry_worker import tasks
from skerry_worker.runtime.distopt.exchange import ExactExchange
from skerry_worker.runtime.objectives.next_token import NextToken
from skerry_worker.runtime.objectives.objective import Loss
from skerry_worker.runtime.training import trainer
from tests.runtime.models import tiny
from tests.runtime.pool import patch, tidy
from tests.runtime.test_models import saved

FROZEN = ("embed_tokens", "layers.1.", "down_proj", "q_proj.weight", "lm_head")


class BySample(NextToken):
    metrics = ["twice"]

    def __call__(self, outputs, batch):
        loss = super().__call__(outputs, batch)
        return Loss(loss.total, len(batch.ids), torch.stack([loss.total, 2 * loss.total]))


@tidy
def _by_sample(request, emit):
    patch(trainer, "build_objective", lambda *_: BySample())
    tasks.run(request, emit)


def test_an_objective_decides_the_count_and_the_metrics(lab):
    run = lab.train(_by_sample, parallel={"pipeline": 2}, train={"steps": 1})
    (step,), expected = run.of("step"), lab.reference(run.job)
    per_sample = step.tokens / run.job.spec.train.global_batch_size
    assert [step.loss, step.metrics["twice"] / 2, step.grad_norm] == pytest.approx(
        [per_sample * x for x in (expected.losses[0], expected.losses[0], expected.grad_norms[0])],
        rel=1e-4,
    )


@tidy
def _without_exchange(request, emit):
    class Silent(ExactExchange):
        start_gradients = start_values = lambda *_, **__: None

    patch(trainer, "build_exchange", lambda *_: Silent(torch.float32, divides_state=True))
    tasks.run(request, emit)


def test_nothing_crosses_blocks_but_through_the_exchange(lab):
    sections = {"parallel": {"data": 2}, "distopt": {"shard": "all"}, "train": {"steps": 2}}
    assert lab.train(_without_exchange, [1, 1], **sections).curve("cross_block_bytes") == [0, 0]


def test_a_split_model_trains_only_the_chosen_parameters(lab, tmp_path):
    model = saved(tmp_path, tiny("qwen2")) | {"freeze": [f"*{part}*" for part in FROZEN]}
    sections = {"train": {"steps": 3}, "optimizer": {"clip_grad_norm": 0.1}}
    lab.assert_reference(lab.train(model=model, parallel={"tensor": 2}, **sections))
