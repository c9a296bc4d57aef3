"""A seeded set of jobs in which every value of each setting meets every value of each other."""

import math
import random
from functools import cache
from itertools import combinations, product

from skerry_worker.runtime.models.families import FAMILIES

MOST_RANKS = 8
MIXTURES = [name for name, family in FAMILIES.items() if family.mixture]
OF_NINE_EXPERTS = ["mixtral", "glm4_moe", "deepseek_v3"]  # the others have too few for 8 ranks
SWITCH = [False, True]
DEGREES = ["parallel.data", "parallel.tensor", "parallel.pipeline", "parallel.sequence"]
FACTORS = {
    "family": list(FAMILIES),
    **{degree: [1, 2, 3, 4] for degree in DEGREES},
    "parallel.expert": [1, 2],
    "objective": ["next_token", "dpo"],
    "lora": SWITCH,
    "model.freeze": SWITCH,
    "model.add_tokens": SWITCH,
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
    "distopt.shard_params": SWITCH,
    "distopt.cross_block_every": [1, 2],
    "train.pipeline_schedule": ["1f1b", "interleaved"],
    "train.activation_checkpointing": SWITCH,
    "train.device_microbatch_size": [1, "auto"],
    "blocks": ["one", "halves", "one apart"],
}
COSTLY = {
    ("objective", "dpo"),
    ("model.freeze", True),
    ("model.add_tokens", True),
    ("train.device_microbatch_size", 1),
}
"""They take more passes, or a reference of their own, so a job has one only to make a pair."""
PLAIN = {name: values[0] for name, values in FACTORS.items()}
# Wire types below fp32 are not here: they promise no exact result, and have tests of their own.


def ranks(case):
    return math.prod(case[degree] for degree in DEGREES)


def is_valid(case):
    if case["distopt.shard_params"] and case["distopt.shard"] == "none":
        return False
    data, is_rare = case["parallel.data"], case["distopt.cross_block_every"] > 1
    has_twins = {"halves": data % 2 == 0, "one apart": ranks(case) == data > 1}
    if is_rare and (case["distopt.shard"] == "all" or not has_twins.get(case["blocks"])):
        return False
    if case["parallel.expert"] == 1:
        return True
    if case["parallel.tensor"] == 4 and case["family"] not in OF_NINE_EXPERTS:
        return False
    has_stages_apart = case["parallel.pipeline"] == 2 and not is_rare
    in_one_block = {"one": True, "halves": data == 4 or has_stages_apart}
    return case["family"] in MIXTURES and data % 2 == 0 and in_one_block.get(case["blocks"], False)


def at_work(case):
    """`mp` needs a tensor group, `distopt` replicas, and so on."""
    idle = {
        "mp.": case["parallel.tensor"] == 1,
        "distopt.": case["parallel.data"] * case["parallel.sequence"] == 1,
        "train.pipeline_schedule": case["parallel.pipeline"] == 1,
    }
    idle = tuple(prefix for prefix, is_idle in idle.items() if is_idle)
    return [item for item in case.items() if not item[0].startswith(idle)]


def pairs_in(case):
    return set(combinations(at_work(case), 2))


def cost(job):
    """Of a layout, in CPU-seconds. Each rank of a tensor or sequence group makes every pass."""
    return 1 + 0.15 * ranks(job) + 0.5 * job["parallel.tensor"] * job["parallel.sequence"]


@cache
def pairs():
    """Each pair that can be at work, with the fewest ranks that hold it."""
    values = (product([name], FACTORS[name]) for name in FACTORS)
    every = (pair for two in combinations(map(list, values), 2) for pair in product(*two))
    return {pair: ranks(job) for pair in every if (job := next(_holding(pair), None))}


def _holding(pair):
    """The plainest job of each layout that holds the pair, the narrowest first."""
    jobs = (job | _with_blocks(pair) for job in _layouts() if _has_room(job, pair))
    return (job for job in jobs if is_valid(job) and {*pair} <= {*at_work(job)})


@cache
def _layouts():
    layouts = (dict(zip(DEGREES, d, strict=True)) for d in product(*map(FACTORS.get, DEGREES)))
    jobs = (PLAIN | {"family": OF_NINE_EXPERTS[0]} | layout for layout in layouts)
    return sorted((job for job in jobs if ranks(job) <= MOST_RANKS), key=ranks)


def _with_blocks(pair):
    """Only two blocks can train apart."""
    blocks = "one apart" if ("parallel.data", 3) in pair else "halves"
    return ({"blocks": blocks} if ("distopt.cross_block_every", 2) in pair else {}) | dict(pair)


def _has_room(job, pair):
    return all(job[name] == value for name, value in pair if name in DEGREES)


def cases(seed=0):
    """Greedily, and the widest pair first."""
    draw, missing, chosen = random.Random(seed), set(pairs()), []
    for pair in sorted(missing, key=_turn):
        if pair in missing:
            job = max(_holding(pair), key=lambda job: _worth(job, pair, missing))
            chosen.append(_completed(job, pair, missing, draw))
            missing -= pairs_in(chosen[-1])
    return chosen


def _turn(pair):
    """Pairs with a family come late, since the jobs for the others bring many of them along."""
    return -pairs()[pair], "family" in dict(pair), repr(pair)


def _worth(job, pair, missing):
    """Of a layout. A second degree costs less than a job of its own."""
    family = "family", dict(pair).get("family")
    split = (name for name in DEGREES if job[name] > 1)
    return sum((family, (name, job[name])) in missing for name in split) / cost(job)


def _completed(case, pair, missing, draw):
    """Each setting that is left takes the value that makes the most missing pairs."""
    for name in [name for name in FACTORS if name not in (*DEGREES, *dict(pair))] * 2:
        others = [item for item in at_work(case) if item[0] != name]

        def gain(value, name=name, others=others):
            item = name, value
            found = sum((item, other) in missing or (other, item) in missing for other in others)
            return found, item not in COSTLY

        values = draw.sample(FACTORS[name], len(FACTORS[name]))
        case = case | {name: max((v for v in values if is_valid(case | {name: v})), key=gain)}
    return case
