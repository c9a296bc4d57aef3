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
PLAIN = {name: values[0] for name, values in FACTORS.items()}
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
        for (a, _), (b, _) in pairs_in(PLAIN | layout):
            values = ([layout[name]] if name in layout else FACTORS[name] for name in (a, b))
            found |= {((a, x), (b, y)) for x, y in product(*values)}
    return found


def cases(seed=0):
    """Greedily, and the widest pair first, since a job costs as much as it has ranks."""
    draw, missing, fitting, chosen = random.Random(seed), reachable_pairs(), layouts(), []
    for pair in sorted(missing, key=_turn):
        if pair in missing:
            holding = draw.sample([layout | dict(pair) for layout in fitting], len(fitting))
            narrowest = min((c for c in holding if pair in pairs_in(PLAIN | c)), key=ranks)
            chosen.append(_completed(narrowest, missing, draw))
            missing -= pairs_in(chosen[-1])
    return chosen


def _turn(pair):
    """Pairs with a family come late, since the jobs for the others bring many of them along."""
    return -ranks(dict(pair)), "family" in dict(pair), repr(pair)


def _completed(given, missing, draw):
    """Each other setting takes the value that makes the most missing pairs."""
    case = {name: given.get(name, draw.choice(values)) for name, values in FACTORS.items()}
    for name in [name for name in FACTORS if name not in given] * 2:
        options = (case | {name: value} for value in draw.sample(FACTORS[name], len(FACTORS[name])))
        case = max(options, key=lambda option: len(pairs_in(option) & missing))
    return case
