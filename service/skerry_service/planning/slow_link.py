"""Says when the link between blocks bounds a job, and what each remedy would gain."""

import math
from collections.abc import Iterator
from dataclasses import replace

from skerry_service.planning.blocks import Blocks
from skerry_service.planning.search import Candidate, Search
from skerry_service.planning.workload import Change

BOUND = 1.5
"""A step that the link makes so many times as long is bound by it."""
WORTH_SAYING = 1.1
MORE_SAMPLES = 4


def link_warnings(chosen: Candidate, blocks: Blocks) -> Iterator[str]:
    work = chosen.pieces.workload
    free = replace(work.hardware, cross_block=math.inf)
    unbound_s = chosen.retimed(replace(work, hardware=free)).step_s
    if chosen.step_s > BOUND * unbound_s:
        gains = sorted(_remedies(chosen, blocks), reverse=True)
        helps = [f"{what} ({gain:.1f}x)" for gain, what in gains if gain > WORTH_SAYING]
        yield (
            f"The link between blocks bounds this job: a step takes about "
            f"{_seconds(chosen.step_s)} at {_rate(work.hardware.cross_block)}, and would take "
            f"{_seconds(unbound_s)} without it. "
            f"What would help: {'; '.join([*helps, 'a faster link'])}."
        )


def _remedies(chosen: Candidate, blocks: Blocks) -> Iterator[tuple[float, str]]:
    """Each with the estimated gain in tokens a second."""
    work, degrees = chosen.pieces.workload, chosen.layout.degrees
    changes: list[Change] = [
        {"distopt.cross_block_dtype": "bf16"},
        {"distopt.shard": "all", "distopt.overlap_param_sync": True},
        {"train.pipeline_schedule": "1f1b"},
    ]
    for change in changes:
        changed, words = work.changed(change)
        yield chosen.step_s / chosen.retimed(changed).step_s, words
    samples = MORE_SAMPLES * work.spec.train.global_batch_size
    changed, words = work.changed({"train.global_batch_size": samples})
    number, tokens = (MORE_SAMPLES * n for n in (chosen.batches.number, chosen.batches.step_tokens))
    longer = replace(chosen, batches=chosen.batches._replace(number=number, step_tokens=tokens))
    yield MORE_SAMPLES * chosen.step_s / longer.retimed(changed).step_s, words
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
