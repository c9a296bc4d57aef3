"""Jobs small enough to train in a moment."""

TEXT = "The tide leaves the skerry twice a day, and twice a day it comes back.\n" * 40
LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def tiny(train, steps=4, **sections):
    return {
        "model": {"config": LLAMA},
        "data": {"train": train, "seq_len": 32},
        "train": {"steps": steps, "global_batch_size": 4},
        **sections,
    }


def never_starts(train, **sections):
    """Larger than the cluster, so it stays queued and costs no training."""
    return tiny(train, parallel={"data": 64}, **sections) | {
        "train": {"steps": 1, "global_batch_size": 64}
    }
