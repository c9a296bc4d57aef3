"""Real weights from the Hugging Face Hub, on real text."""

from pydoc_data.topics import topics

import pytest

NO_DROPOUT = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model", "parallel"),
    [
        ({"name": "HuggingFaceTB/SmolLM2-135M"}, {"tensor": 2, "pipeline": 2}),
        ({"name": "distilbert/distilgpt2", "config": NO_DROPOUT}, {"tensor": 2}),
    ],
    ids=["SmolLM2-135M", "distilgpt2"],
)
def test_a_pretrained_model_follows_the_one_process_curve(lab, model, parallel):
    rows = [{"text": topics[name]} for name in sorted(topics)]
    run = lab.train(
        model=model,
        parallel=parallel,
        data={"train": lab.write_rows("topics.jsonl", rows), "seq_len": 48, "eval": None},
        train={"global_batch_size": 2, "device_microbatch_size": 1},
        optimizer={"lr": 1e-4, "eps": 1e-8, "clip_grad_norm": 1.0},
        distopt={"bucket_cap_mb": "auto"},
    )
    lab.assert_reference(run)
