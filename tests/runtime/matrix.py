"""A seeded set of jobs in which every value of each setting meets every value of each other."""

import math
import random
from itertools import combinations, product

from tests.runtime.models import FAMILIES

MOST_RANKS = 8
SWITCH = [False, True]
FACTORS = {
    "family": list(FAMILIES),
    "parallel.data": [1, 2, 3, 4],
    "parallel.tensor": [1, 2, 3, 4],
    "parallel.pipeline": [1, 2, 3, 4],
    "parallel.sequence": [1, 2, 3, 4],
    "mp.need_broadcast_data": SWITCH,
    "mp.async_allreduce": SWITCH,
    "mp.sync_grad": SWITCH,
    "mp.sync_param": SWITCH,
    "mp.sync_moment": SWITCH,
    "mp.sync_mode": ["broadcast", "average"],
    "distopt.overlap_grad_sync": SWITCH,
    "distopt.overlap_param_sync": SWITCH,
    "distopt.bucket_cap_mb": [0.02, "auto"],
    "distopt.shard": ["block", "all", "none"],
    "train.pipeline_schedule": ["1f1b", "interleaved"],
    "train.activation_checkpointing": SWITCH,
    "train.device_microbatch_size": [1, "auto"],
    "blocks": ["one", "halves", "one apart"],
}
# The 16-bit wire types are not here: they promise no exact result, and have tests of their own.


def ranks(case):
    return math.prod(value for name, value in case.items() if name.startswith("parallel."))


def pairs_in(case):
    """Those that are at work in it: `mp` needs a tensor group, `distopt` replicas, and so on."""
    idle = {
        "mp.": case["parallel.tensor"] == 1,
        "distopt.": case["parallel.data"] * case["parallel.sequence"] == 1,
        "train.pipeline_schedule": case["parallel.pipeline"] == 1,
    }
    idle = tuple(prefix for prefix, is_idle in idle.items() if is_idle)
    return set(combinations([item for item in case.items() if not item[0].startswith(idle)], 2))


def layouts():
    names = [name for name in FACTORS if name.startswith("parallel.")]
    every = (dict(zip(names, d, strict=True)) for d in product(*map(FACTORS.get, names)))
    return [layout for layout in every if ranks(layout) <= MOST_RANKS]


def reachable_pairs():
    found = set()
    for layout in layouts():
        sample = {name: layout.get(name, values[0]) for name, values in FACTORS.items()}
        for (a, _), (b, _) in pairs_in(sample):
            values = ([layout[name]] if name in layout else FACTORS[name] for name in (a, b))
            found |= {((a, x), (b, y)) for x, y in product(*values)}
    return found


def cases(seed=0):
    """Greedily: for a pair that is still missing, the best of some random jobs that hold it."""
    draw, missing, fitting, chosen = random.Random(seed), reachable_pairs(), layouts(), []
    while missing:
        pair = min(missing, key=repr) if len(missing) < 400 else None
        candidates = []
        while len(candidates) < 12:
            case = {name: draw.choice(values) for name, values in FACTORS.items()}
            case |= draw.choice(fitting) | dict(pair or ())
            if ranks(case) <= MOST_RANKS and (pair is None or pair in pairs_in(case)):
                candidates.append(case)
        chosen.append(max(candidates, key=lambda case: len(pairs_in(case) & missing)))
        missing -= pairs_in(chosen[-1])
    return chosen
