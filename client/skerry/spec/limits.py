"""Sizes that no real job has, so that a slip of some zeros is refused before it costs anything."""

import math
from functools import partial

from skerry.spec.rules import ALL_AUTO, DEGREES, Fields, Rules

MOST_STEPS = 100_000_000
MOST_WORKERS = 2**17
MOST_SAMPLES = 2**24
MOST_STEP_TOKENS = 2**34


def _at_most(field: str, most: int, fields: Fields) -> str | None:
    value = fields[field]
    if isinstance(value, int | float) and value > most:
        return f"{value:,} is over the limit of {most:,}. Write a smaller number."
    return None


def _degrees_together(fields: Fields) -> str | None:
    given = {name: n for name in DEGREES if (n := fields[f"parallel.{name}"]) not in ("auto", 1)}
    if fields["parallel.data"] == "auto" and fields["parallel.expert"] not in ("auto", 1):
        given["expert"] = fields["parallel.expert"]
    workers = math.prod(given.values())
    if workers <= MOST_WORKERS or max(given.values()) > MOST_WORKERS:  # that one is told alone
        return None
    factors = " x ".join(f"{name} {degree}" for name, degree in given.items())
    return f"{factors} is {workers:,} workers, over the limit of {MOST_WORKERS:,}. Lower a degree."


def _share_of_a_sample(fields: Fields) -> str | None:
    share = fields["train.device_microbatch_size"]
    if isinstance(share, float) and 0 < share < 1 / MOST_WORKERS:
        return f"{share} splits a sample over more than {MOST_WORKERS:,} workers. Write auto."
    return None


def _batch(fields: Fields) -> str | None:
    if told := _at_most("train.global_batch_size", MOST_SAMPLES, fields):
        return told
    samples, seq_len = fields["train.global_batch_size"], fields["data.seq_len"]
    if samples * seq_len > MOST_STEP_TOKENS:
        return (
            f"{samples:,} samples x data.seq_len {seq_len:,} is over the limit of "
            f"{MOST_STEP_TOKENS:,} tokens a step. It counts samples, not tokens: lower either."
        )
    return None


LIMITS: Rules = {
    **{
        field: partial(_at_most, field, most)
        for field, most in {
            "train.steps": MOST_STEPS,
            "train.epochs": MOST_STEPS,
            "resources.workers": MOST_WORKERS,
            **{f"parallel.{name}": MOST_WORKERS for name in ALL_AUTO},
        }.items()
    },
    "parallel": _degrees_together,
    "train.device_microbatch_size": _share_of_a_sample,
    "train.global_batch_size": _batch,
}
