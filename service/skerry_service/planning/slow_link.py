"""Says when the link between blocks bounds a job, and what each remedy would gain."""

import math
from collections.abc import Iterator
from dataclasses import replace

from skerry_service.planning.blocks import Blocks
from skerry_service.planning.exact import overlapped, tuned
from skerry_service.planning.search import Candidate, Search
from skerry_service.planning.timing import Timing
from skerry_service.planning.workload import Change

BOUND = 1.5
"""A step that the link makes so many times as long is bound by it."""
WORTH_SAYING = 1.1
MORE_SAMPLES = 4
USUAL_EVERY = 16


def link_warnings(chosen: Candidate, plain: Candidate, blocks: Blocks) -> Iterator[str]:
    """`plain` is `chosen` before its `shard` and `overlap_param_sync` were."""
    work = chosen.work
    free = replace(work.hardware, cross_block=math.inf)
    unbound_s = chosen.retimed(replace(work, hardware=free)).step_s
    if chosen.step_s > BOUND * unbound_s:
        helps = [*_worth_saying(_remedies(chosen, plain, blocks)), "a faster link"]
        inexact = "; ".join(_worth_saying(_inexact_remedies(chosen, plain, blocks)))
        mean = " on average, with the warm-up," * bool(chosen.timing.merging)
        yield (
            f"The link between blocks bounds this job: a step takes about "
            f"{_seconds(chosen.step_s)}{mean} at {_rate(work.hardware.cross_block)}, and would "
            f"take {_seconds(unbound_s)} without it. What would help: {'; '.join(helps)}."
            + f" These would too, but change the result: {inexact}."
            * bool(inexact)
        )


def _worth_saying(remedies: Iterator[tuple[float, str]]) -> list[str]:
    gains = sorted(remedies, reverse=True)
    return [f"{what} ({gain:.1f}x)" for gain, what in gains if what and gain > WORTH_SAYING]


def _inexact_remedies(
    chosen: Candidate, plain: Candidate, blocks: Blocks
) -> Iterator[tuple[float, str]]:
    work = plain.work
    yield _gain(chosen, plain, {"distopt.cross_block_dtype": "bf16"})
    yield _larger_batch(chosen, plain)
    changes: list[Change] = [{"distopt.cross_block_dtype": wire} for wire in ("int8", "int4")]
    if (every := work.spec.distopt.cross_block_every) == 1:
        own: Change = {"distopt.shard": "block"} if work.shard == "all" else {}
        changes.append({"distopt.cross_block_every": USUAL_EVERY, **own})
    else:
        changes += [{"distopt.cross_block_every": 4 * every}, {"distopt.cross_block_warmup": 0}]
    for changed, words in map(work.changed, changes):
        if "twin" in plain.timing.traffic.kinds and not plain.layout.straddles:
            pieces = replace(plain.pieces, work=changed)
            best = Candidate.fastest(Timing(pieces, plain.layout, plain.timing.shares))
            more = ", with more memory" * (not best.fits)
            yield chosen.step_s / overlapped(best).step_s, words and words + more
        elif work.shape.splittable and words:  # It helps only in a layout where gradients cross.
            for best in Search(changed, {}, blocks).ranked(plain.layout.degrees.workers)[:1]:
                if "twin" in best.timing.traffic.kinds and not best.layout.straddles:
                    setting = best.layout.degrees.as_setting(bool(work.shape.experts))
                    yield chosen.step_s / overlapped(best).step_s, f"{words}, {setting}"


def _gain(chosen: Candidate, before: Candidate, change: Change) -> tuple[float, str]:
    changed, words = before.work.changed(change)
    return chosen.step_s / tuned(before.retimed(changed), link_is_known=True).step_s, words


def _larger_batch(chosen: Candidate, plain: Candidate) -> tuple[float, str]:
    shares = replace(
        plain.timing.shares, samples=[MORE_SAMPLES * n for n in plain.timing.shares.samples]
    )
    number, tokens = (MORE_SAMPLES * n for n in (plain.batches.number, plain.batches.step_tokens))
    batches = plain.batches._replace(number=number, step_tokens=tokens)
    longer = Candidate.of(Timing(plain.pieces, plain.layout, shares), batches)
    times, words = _gain(chosen, longer, {"train.global_batch_size": sum(shares.samples)})
    return MORE_SAMPLES * times, words


def _remedies(chosen: Candidate, plain: Candidate, blocks: Blocks) -> Iterator[tuple[float, str]]:
    """Those that keep the result, each with the estimated gain in tokens a second."""
    work, degrees = plain.work, chosen.layout.degrees
    yield _gain(chosen, plain, {"train.pipeline_schedule": "1f1b"})
    if work.spec.distopt.cross_block_every == 1:
        both: Change = {"distopt.shard": "all", "distopt.overlap_param_sync": True}
        times, words = _gain(chosen, plain, both)
        yield times, words + ", so that a fault goes back to a checkpoint" * (work.shard != "all")
    if work.shape.splittable:
        # Another layout may fit only with less kept on each rank.
        free, _ = work.changed({"train.device_microbatch_size": "auto"})
        to_beat_s = chosen.step_s
        recomputed: Change = {"train.activation_checkpointing": True}
        savings = [{}, recomputed]
        if work.spec.distopt.shard != "none" and not work.shards_params:
            savings.append({**recomputed, "distopt.shard_params": True})
        for changed, words in map(free.changed, savings):
            for best in Search(changed, {}, blocks).ranked(degrees.workers)[:1]:
                if WORTH_SAYING * best.step_s < to_beat_s:
                    to_beat_s = best.step_s
                    setting = best.layout.degrees.as_setting(bool(free.shape.experts))
                    yield chosen.step_s / best.step_s, ", ".join(filter(None, [setting, words]))


def _seconds(seconds: float) -> str:
    return f"{float(f'{seconds:.3g}'):,g} s"


def _rate(bytes_per_s: float) -> str:
    mbit = 8 * bytes_per_s / 1e6
    return f"{mbit / 1000:.3g} Gbit/s" if mbit >= 999.5 else f"{mbit:.3g} Mbit/s"
