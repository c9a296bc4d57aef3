"""What `auto` means for `distopt.shard` and `overlap_param_sync`. Neither changes the result."""

from skerry.messages.shape import ModelShape
from skerry.spec import JobSpec
from skerry_service.planning.search import Candidate
from skerry_service.planning.workload import is_exact

OVERLAP_SAVES_S = 0.01
SHARDING_GAIN, SHARDING_SAVES_S = 1.08, 0.1
"""`shard: all` gives up the copies that save a lost rank's steps, so it must be clearly faster."""
LEAST_TRAINED = 5_000_000
"""Parameters. Fewer are not worth measuring the link for."""


def may_shard_all(spec: JobSpec, shape: ModelShape) -> bool:
    """Only where a checkpoint bounds what a fault then costs, and the result stays the same."""
    every, steps = spec.checkpoint.every, spec.train.steps
    saves = every == "auto" or (every is not None and every < (steps or every + 1))
    # Such a job is meant to go on without a block, from the others' copies.
    may_shrink = spec.parallel.data == "auto"
    is_open, is_large = spec.distopt.shard == "auto", shape.weights.trained >= LEAST_TRAINED
    may_span = spec.parallel.data != 1 and spec.network.placement != "require_one_block"
    return is_open and is_large and may_span and saves and is_exact(spec) and not may_shrink


def overlapped(plain: Candidate) -> Candidate:
    """Only a listed family is known to use no weight before its layer has waited for it."""
    work = plain.work
    if work.spec.distopt.overlap_param_sync != "auto" or not work.shape.splittable:
        return plain
    other = plain.retimed(work.changed({"distopt.overlap_param_sync": True})[0])
    return other if plain.step_s - other.step_s >= OVERLAP_SAVES_S else plain


def tuned(plain: Candidate, link_is_known: bool) -> Candidate:
    """With the fastest of the settings that the spec leaves open."""
    work, safe = plain.work, overlapped(plain)
    if (
        link_is_known
        and "twin" in plain.timing.traffic.kinds
        and may_shard_all(work.spec, work.shape)
    ):
        divided = overlapped(plain.retimed(work.changed({"distopt.shard": "all"})[0]))
        to_beat_s = min(safe.step_s / SHARDING_GAIN, safe.step_s - SHARDING_SAVES_S)
        if divided.fits and divided.step_s <= to_beat_s:
            return divided
    return safe
