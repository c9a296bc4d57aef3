"""Plays all ranks' schedules together, under NCCL's rules.

A kernel starts once all before it in its stream have ended. A collective or a message holds its
stream until every member has come to it, and members' operations pair up in the order of their
launch. What leaves a block takes turns on that block's uplink.
"""

import heapq
import math
import pickle
from collections import Counter, defaultdict
from functools import cache
from itertools import count, pairwise
from unittest import mock

from skerry.spec.sections import ModelSpec
from skerry_worker.runtime.models.blueprint import Blueprint
from tests.runtime.recording import record


class Deadlock(AssertionError):
    pass


def record_all(job, **options):
    blueprint, pickled = _model(job.spec.model.model_dump_json(), job.storage)
    with mock.patch.object(Blueprint, "skeleton", lambda _, **o: pickle.loads(pickled(**o))):
        return [record(job, blueprint, rank, **options) for rank in range(len(job.plan.ranks))]


@cache
def _model(section, storage):
    """To build its skeleton would take half of each rank's time, and to unpickle it little."""
    blueprint = Blueprint.read(ModelSpec.model_validate_json(section), storage)
    build = blueprint.skeleton
    return blueprint, cache(lambda **options: pickle.dumps(build(**options)))


def replay(plan, schedules, flops=1.0, link=math.inf, one_queue=False, stuck=None):
    """Returns the time at which all is done. With `stuck`, that kernel never ends.

    With `one_queue` each rank runs one kernel at a time, in the order of their launch. That is the
    worst that shared hardware queues, lazily loaded kernels or a host that waits can do.
    """
    waits, followers, meetings = {}, defaultdict(list), _meetings(schedules)
    for schedule in schedules:
        for before, op in pairwise([None, *schedule.ops]):
            after = {*op.after, *([before] if one_queue and before else [])}
            op.ended, waits[op] = None, len(after)
            for earlier in after:
                followers[earlier].append(op)
    absent = {op: [len(meeting)] for meeting in meetings.values() for op in meeting[:1]}
    endings, order, uplinks = [], count(), Counter()

    def start(op, now):
        if op is stuck:
            return
        if not op.communicator:
            heapq.heappush(endings, (now + op.flops / flops, next(order), op))
            return
        meeting = meetings[op]
        (left := absent[meeting[0]])[0] -= 1
        if not left[0]:
            end = now
            for block, size in _leaving(plan, op).items():
                uplinks[block] = max(now, uplinks[block]) + size / link
                end = max(end, uplinks[block])
            for member in meeting:
                heapq.heappush(endings, (end, next(order), member))

    for op in [op for op, left in waits.items() if not left]:
        start(op, 0)
    now = 0
    while endings:
        now, _, op = heapq.heappop(endings)
        op.ended = now
        for follower in followers[op]:
            waits[follower] -= 1
            if not waits[follower]:
                start(follower, now)
    if not stuck and any(op.ended is None for op in waits):
        held = {rank: schedule.meter.waiting_in() for rank, schedule in enumerate(schedules)}
        raise Deadlock(f"the ranks wait in {held}")
    return now


def _meetings(schedules):
    """For each operation, all members' part in it."""
    launched = defaultdict(lambda: defaultdict(list))
    for rank, schedule in enumerate(schedules):
        for op in schedule.ops:
            if op.communicator:
                launched[op.communicator][rank].append(op)
    meetings = {}
    for communicator, by_rank in launched.items():
        members = getattr(communicator, "ranks", communicator)
        if len({len(by_rank[rank]) for rank in members}) > 1:
            raise Deadlock(f"the members of {communicator} launch unequal numbers of operations")
        for meeting in zip(*(by_rank[rank] for rank in members), strict=True):
            names = [op.name for op in meeting]
            is_alike = names == ["send", "recv"] or len({*names, "send", "recv"}) == 3
            if not is_alike or len({op.nbytes for op in meeting}) > 1:
                raise Deadlock(f"{[(op.name, op.nbytes) for op in meeting]} meet in {communicator}")
            meetings |= dict.fromkeys(meeting, meeting)
    return meetings


def _leaving(plan, op):
    """Bytes by the block that they leave. A ring takes two laps for an all-reduce."""
    if not getattr(op.communicator, "crosses_blocks", False):
        return {}
    blocks = [plan.ranks[rank].block for rank in op.communicator.ranks]
    if op.name in ("send", "recv"):
        return {blocks[0]: op.nbytes}
    laps = 2 if op.name == "allreduce" else 1
    return dict.fromkeys(blocks, laps * op.nbytes * (len(blocks) - 1) / len(blocks))
