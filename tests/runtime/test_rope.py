"""A packed document gets the rotary frequencies that it would get alone."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.runtime.models import SIZES, tiny
from tests.runtime.test_models import saved

LENGTHS = [[3, 7, 14], [6, 5, 13], [11, 9, 4], [24]]
"""Each sample's documents: on both sides of 6, and at it."""
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 4,
    "long_factor": [9.0] * 4,
    "original_max_position_embeddings": 6,
}
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0}
SHARP = {"initializer_range": 0.3, "head_dim": 8}
SPLIT = {"sequence": 2, "pipeline": 2}


@pytest.mark.parametrize(
    ("config", "rope", "longest", "parallel"),
    [
        (tiny("llama"), LONGROPE, 48, SPLIT),
        (tiny("qwen3"), DYNAMIC, 6, SPLIT),
        ({"model_type": "cohere", **SIZES, "logit_scale": 1.0}, LONGROPE, 48, {}),
        ({"model_type": "starcoder2", **SIZES}, DYNAMIC, 6, {}),
    ],
    ids=["split-longrope", "split-dynamic", "whole-longrope", "whole-dynamic"],
)
def test_each_document_has_the_loss_that_a_fresh_stock_model_gives_it(
    lab, tmp_path, config, rope, longest, parallel
):
    settings = {"rope_parameters": {"rope_theta": 50.0, **rope}, "max_position_embeddings": longest}
    model = saved(tmp_path, config | SHARP | settings)
    draw = torch.Generator().manual_seed(0)
    documents = [
        [*torch.randint(1, 256, [length - 1], generator=draw).tolist(), 256]
        for sample in LENGTHS
        for length in sample
    ]
    rows = lab.write_rows("rope.jsonl", [{"input_ids": ids} for ids in documents])
    run = lab.train(
        model=model,
        data={"train": rows, "eval": None, "seq_len": 24, "shuffle": False},
        train={"steps": 2, "global_batch_size": 4},
        parallel=parallel,
    )
    total = 0
    for ids in (torch.tensor([ids]) for ids in documents):
        stock = AutoModelForCausalLM.from_pretrained(tmp_path)
        total += stock(ids, labels=ids).loss.item() * (ids.numel() - 1)
    assert run.curve()[0] == pytest.approx(total / (96 - len(documents)), rel=1e-5)
    lab.assert_reference(run)
