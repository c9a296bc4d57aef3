"""Adapters, frozen layers and sharded parameters, and the advice to a job that does not fit."""

import re
from dataclasses import replace

import pytest
import yaml

from skerry.faults import SpecError
from skerry.messages.shape import Weights
from skerry.spec import JobSpec
from skerry_service.planning import imagined_nodes, plan
from tests.planning.cases import (
    LLAMA_8B,
    LLAMA_70B,
    MIXTURE_30B,
    QWEN_32B,
    SMALL,
    adapted,
    cluster,
    job,
)

RECOMPUTED = {"activation_checkpointing": True}


def test_frozen_weights_are_held_once_and_never_cross_blocks():
    shape = adapted(SMALL)
    chosen = plan(job({"data": 2}), shape, cluster([1], [1], gpus=True))
    trained = chosen.trained_parameters
    assert (chosen.parameters - trained, chosen.cross_block_bytes) == (
        SMALL.parameters,
        8 * trained,
    )
    assert chosen.ranks[0].state_bytes == 2 * SMALL.parameters + 18 * trained
    assert shape.flops_per_token(0) / SMALL.flops_per_token(0) == pytest.approx(2 / 3, abs=0.01)


def test_layers_before_the_first_that_trains_are_cheap_and_get_no_gradient():
    (layer,) = SMALL.kinds
    frozen = replace(adapted(SMALL, one_in=10**9).kinds[0], has_backward=False)
    shape = replace(SMALL, kinds=(frozen, layer), order=(0,) * 9 + (1,) * 3)
    shape = replace(shape, embedding=Weights(SMALL.embedding.held))
    spec, nodes = job({"pipeline": 2}), cluster([1], [1])
    chosen = plan(spec, shape, nodes)
    assert chosen.stages == [9, 3]
    assert 2 * chosen.cross_block_bytes == plan(spec, SMALL, nodes).cross_block_bytes


@pytest.mark.parametrize(("shard", "bytes_each"), [("block", 16 / 4), ("all", 6 / 4 + 12 / 8)])
def test_sharded_parameters_are_divided_in_the_block_alone(shard, bytes_each):
    nodes = cluster([4], [4], gpus=True)
    whole, sharded = (
        plan(job({"data": 8}, distopt={"shard": shard, "shard_params": on}), SMALL, nodes)
        for on in (False, True)
    )
    assert {rank.state_bytes for rank in sharded.ranks} == {bytes_each * SMALL.parameters}
    assert sharded.cross_block_bytes == whole.cross_block_bytes


@pytest.mark.parametrize(
    ("shape", "gpus", "parallel", "sharded"),
    [
        (adapted(LLAMA_8B), "1xL4", None, False),
        (adapted(LLAMA_70B), "4xH100", None, True),
        (adapted(LLAMA_70B), "4xH100", "auto", False),
        (QWEN_32B, "8xH100", None, True),
        (MIXTURE_30B, "8xH100", None, True),
        (MIXTURE_30B, "8xH100", "auto", False),
    ],
)
def test_auto_shards_parameters_only_where_nothing_else_fits(shape, gpus, parallel, sharded):
    spec = job(parallel, workers=int(gpus[0]), seq_len=4096, batch=8, train=RECOMPUTED)
    for choose_unmeasured in (False, True):
        chosen = plan(spec, shape, imagined_nodes(gpus), choose_unmeasured=choose_unmeasured)
        assert chosen.shard_params == sharded


@pytest.mark.parametrize(
    ("shape", "gpus", "settings", "advice"),
    [
        (QWEN_32B, "8xH100", {"workers": 8}, "with train.activation_checkpointing: true."),
        (
            QWEN_32B,
            "8xH100",
            {"workers": 8, "train": RECOMPUTED, "distopt": {"shard_params": False}},
            "with distopt.shard_params: auto.",
        ),
        (
            QWEN_32B,
            "8xH100",
            {"train": RECOMPUTED},
            "on 8 GPUs, with resources.workers: 8. Or it fits with lora: {}.",
        ),
        (
            LLAMA_8B,
            "1xL4",
            {},
            "Or it fits with lora: {}, train.activation_checkpointing: true.",
        ),
    ],
)
def test_a_job_that_does_not_fit_is_told_the_smallest_change(shape, gpus, settings, advice):
    shape, nodes = replace(shape, with_lora=adapted(shape)), imagined_nodes(gpus)
    spec = job(seq_len=4096, batch=8, **settings)
    with pytest.raises(SpecError) as refusal:
        plan(spec, shape, nodes)
    message = refusal.value.errors[0].message
    assert message.endswith(advice)

    last, changed = message.rpartition(" fits ")[2], spec.model_dump()
    for section, key, value in re.findall(r"(\w+)\.(\w+): (\w+)", last):
        changed[section][key] = yaml.safe_load(value)
    assert plan(JobSpec.parse(changed), shape.with_lora if "lora" in last else shape, nodes)


def test_other_degrees_on_the_same_gpus_are_advised_before_more_gpus():
    spec, nodes = job({"data": 5}, seq_len=4096, train=RECOMPUTED), imagined_nodes("5x1xL40S")
    advised = "parallel: {data: 1, tensor: 1, pipeline: 5, sequence: 1}"
    with pytest.raises(SpecError, match=re.escape(f"It fits with {advised}.")):
        plan(spec, LLAMA_8B, nodes)
    assert plan(job({"pipeline": 5}, seq_len=4096, train=RECOMPUTED), LLAMA_8B, nodes)
