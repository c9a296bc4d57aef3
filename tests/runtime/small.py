"""Smaller jobs than the lab's, for what depends on neither depth nor accumulation."""

from tests.runtime.lab import Lab
from tests.runtime.models import tiny

ONE_PASS = {"device_microbatch_size": 8}
TWO_PASSES = {"device_microbatch_size": 4}
"""A step of a tiny model costs by its passes. These give the same result as the lab's four."""


def shallow(layers, family="llama", **changes):
    """A `model` section."""
    key = "n_layer" if family == "gpt2" else "num_hidden_layers"
    return {"config": tiny(family, **{key: layers}, **changes)}


TWO_LAYERS = {"model": shallow(2)}
"""A third would make a pipeline's two stages unequal."""


class SmallLab(Lab):
    """By default a job has one layer, and a step one microbatch. It still has five buckets."""

    def spec(self, **sections):
        train = ONE_PASS | sections.get("train", {})
        return super().spec(**{"model": shallow(1)} | sections | {"train": train})
