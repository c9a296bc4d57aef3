"""Rules that tie fields together. Each runs whenever the fields that it reads are sound."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from skerry.faults import Fault
from skerry.spec.paths import REVISIONS, is_hub_id, is_job_model

DEGREES = ("data", "tensor", "pipeline", "sequence")
"""Those whose product is the number of workers."""
ALL_AUTO = dict.fromkeys((*DEGREES, "expert"), "auto")

Fields = Mapping[str, Any]
"""Values by dotted path. A field that has a fault of its own is absent."""
Rules = Mapping[str, Callable[[Fields], str | None]]
"""By the field that each blames."""

_NOT_TEXT = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)|true|false", re.I)
_TEXT_SETTINGS = re.compile(r"label|name|version|revision|hash")


def _model_is_described(fields: Fields) -> str | None:
    if fields["model.name"] is None and "model_type" not in (fields["model.config"] or {}):
        return "give a Hugging Face id or a folder, or a model.config with a model_type."
    return None


def _revision_is_of_a_repository(field: str, fields: Fields) -> str | None:
    revision, name = fields[REVISIONS[field]], fields[field]
    if revision is not None and not (is_hub_id(name) or is_job_model(name)):
        return f"only a Hugging Face id has revisions, and {field} is none. Remove this."
    return None


def _config_has_no_number_as_text(fields: Fields) -> str | None:
    """Other fields have types to convert to. A config keeps text, and "false" counts as true."""
    pending = list((fields["model.config"] or {}).items())
    for key, value in pending:
        if _TEXT_SETTINGS.search(key):
            continue
        if isinstance(value, dict):
            pending += [(f"{key}.{inner}", item) for inner, item in value.items()]
        elif isinstance(value, list):
            pending += [(key, item) for item in value]
        elif isinstance(value, str) and _NOT_TEXT.fullmatch(value.strip()):
            return (
                f"{key} is the text {value!r}. Write a finite number or a switch, without quotes."
            )
    return None


def _length_is_given_once(fields: Fields) -> str | None:
    steps, epochs = fields["train.steps"], fields["train.epochs"]
    if steps is None and epochs is None:
        return "say how long to train, with train.steps or train.epochs."
    if steps is not None and epochs is not None:
        return f"{steps} steps and train.epochs {epochs} are both given. Keep one."
    return None


def _best_has_a_loss(fields: Fields) -> str | None:
    if fields["checkpoint.keep_best"] and fields["data.eval"] is None:
        return "there is nothing to evaluate. Set data.eval, or remove this."
    return None


def _evaluation_has_work(fields: Fields) -> str | None:
    if fields["train.eval_every"] is None or fields["data.eval"] or fields["train.sample_prompts"]:
        return None
    return "there is nothing to evaluate. Set data.eval or train.sample_prompts, or remove this."


def _decay_is_of_wsd(fields: Fields) -> str | None:
    steps, schedule = fields["optimizer.decay_steps"], fields["optimizer.schedule"]
    if steps != "auto" and schedule != "wsd":
        return f"{steps} is for optimizer.schedule wsd, not {schedule}. Write wsd, or auto here."
    return None


def _is_one(product: float) -> bool:
    # The slack admits 0.3333 x 3, which is exactly 1e-4 from 1 before rounding.
    return abs(product - 1) <= 1e-4 + 1e-12


def _microbatch_is_whole_samples(fields: Fields) -> str | None:
    size, sequence = fields["train.device_microbatch_size"], fields["parallel.sequence"]
    if size == "auto" or (isinstance(size, int) and 1 <= size < 2**31):
        return None
    if sequence == "auto":
        if 1e-6 < size < 1 and _is_one(size * round(1 / size)):
            return None
        return f"{size} x parallel.sequence auto cannot be 1. Write 1/n as a decimal, or auto."
    if _is_one(size * sequence):
        return None
    share = f"{1 / sequence:.4g}"
    if not _is_one(float(share) * sequence):
        share = f"{1 / sequence:.6g}"
    return (
        f"{size} x parallel.sequence {sequence} is {size * sequence:.6g}, not 1. "
        f"Write {share}, or auto."
    )


def _degrees_fill_the_workers(fields: Fields) -> str | None:
    workers = fields["resources.workers"]
    degrees = {name: fields[f"parallel.{name}"] for name in DEGREES}
    given = {name: degree for name, degree in degrees.items() if degree != "auto"}
    product = math.prod(given.values())
    if workers is None or workers == product:
        return None
    factors = " x ".join(f"{name} {degree}" for name, degree in given.items())
    if len(given) == len(degrees):
        return f"{workers} is not parallel's {factors} = {product}. Write {product}, or remove it."
    if workers % product:
        return f"{workers} is not a multiple of parallel's {factors} = {product}. Change either."
    return None


def _expert_divides_data(fields: Fields) -> str | None:
    expert, data = fields["parallel.expert"], fields["parallel.data"]
    if expert in ("auto", 1):
        return None
    if data != "auto":
        if data % expert == 0:
            return None
        return (
            f"{expert} does not divide parallel.data {data}. The copies of the model share out "
            f"the experts, so make data a multiple of {expert}, or auto."
        )
    workers = fields["resources.workers"]
    copy = math.prod(n for name in DEGREES if (n := fields[f"parallel.{name}"]) != "auto")
    if workers and workers % copy == 0 and workers // copy % expert:
        return (
            f"{expert} does not divide the {workers // copy} copies of the model that "
            f"resources.workers {workers} leaves room for. Change either."
        )
    return None


def _sharded_parameters_have_owners(fields: Fields) -> str | None:
    if fields["distopt.shard_params"] is True and fields["distopt.shard"] == "none":
        return "with distopt.shard none, nothing is divided. Remove one of the two."
    return None


def _needs_merges(field: str, fields: Fields) -> str | None:
    if fields[field] != "auto" and fields["distopt.cross_block_every"] == 1:
        return (
            f"{fields[field]} is for blocks that train apart, and distopt.cross_block_every is 1. "
            "Set that above 1, or write auto here."
        )
    return None


def _merge_arrives_before_the_next(fields: Fields) -> str | None:
    delay, every = fields["distopt.cross_block_delay"], fields["distopt.cross_block_every"]
    if delay != "auto" and delay >= every > 1:
        return (
            f"{delay} is not below distopt.cross_block_every {every}, and a merge must arrive "
            f"before the next one leaves. Write {every - 1} or less, or auto."
        )
    return _needs_merges("distopt.cross_block_delay", fields)


def _blocks_apart_have_their_own_state(fields: Fields) -> str | None:
    every = fields["distopt.cross_block_every"]
    if fields["distopt.shard"] == "all" and every > 1:
        return (
            f"all divides the optimizer's state among blocks, but with distopt.cross_block_every "
            f"{every} each block needs its own. Write block or auto."
        )
    return None


def _new_tokens_are_distinct(fields: Fields) -> str | None:
    for token, count in Counter[str](fields["model.add_tokens"]).items():
        if token.isspace():
            return f"{token[:40]!r} is blank. Remove it."
        if count > 1:
            return f"{token[:40]!r} is listed {count} times. Keep one."
    return None


RULES: Rules = {
    "model.name": _model_is_described,
    **{REVISIONS[field]: partial(_revision_is_of_a_repository, field) for field in REVISIONS},
    "model.config": _config_has_no_number_as_text,
    "model.add_tokens": _new_tokens_are_distinct,
    "optimizer.decay_steps": _decay_is_of_wsd,
    "parallel.expert": _expert_divides_data,
    "distopt.shard_params": _sharded_parameters_have_owners,
    "distopt.shard": _blocks_apart_have_their_own_state,
    "distopt.cross_block_delay": _merge_arrives_before_the_next,
    "distopt.cross_block_warmup": partial(_needs_merges, "distopt.cross_block_warmup"),
    "distopt.outer_lr": partial(_needs_merges, "distopt.outer_lr"),
    "distopt.outer_momentum": partial(_needs_merges, "distopt.outer_momentum"),
    "train.steps": _length_is_given_once,
    "train.eval_every": _evaluation_has_work,
    "checkpoint.keep_best": _best_has_a_loss,
    "train.device_microbatch_size": _microbatch_is_whole_samples,
    "resources.workers": _degrees_fill_the_workers,
}


def broken_rules(fields: Fields, rules: Rules) -> Iterator[Fault]:
    for field, rule in rules.items():
        try:
            message = rule(fields)
        except KeyError:
            continue
        if message:
            yield Fault(field=field, message=message)
