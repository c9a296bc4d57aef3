from itertools import accumulate, product
from unittest.mock import Mock

import pytest

from skerry_service.planning.memory import _leads
from skerry_worker.runtime.pipeline.timetable import Action, Shape, lead, timetable


@pytest.mark.parametrize("slow", [(), (0,), (1, 2), range(8)])
@pytest.mark.parametrize("stages_each", [1, 2])
def test_every_timetable_runs_each_action_once_and_after_its_input(stages_each, slow):
    for ranks, count, training in product(range(2, 9), range(20), [False, True]):
        shape = Shape(ranks, ranks * stages_each, frozenset(slow) & {*range(ranks)})
        ticks = timetable(shape, count, training)
        when = {action: at for at, tick in enumerate(ticks) for action in tick if action}
        assert sum(map(bool, (a for tick in ticks for a in tick))) == len(when)
        assert set(when) == set(product({False, training}, range(shape.stages), range(count)))
        for action, at in when.items():
            assert when.get(shape.consumer(action), len(ticks)) > at
            if action.backward:
                assert when[action._replace(backward=False)] < at
                assert when.get(Action(True, action.stage, action.microbatch - 1), -1) < at


def test_1f1b_holds_no_more_microbatches_than_there_are_stages_after_it():
    ticks = timetable(Shape(4, 4), 32, True)
    for rank in range(4):
        changes = [-1 if tick[rank].backward else 1 for tick in ticks if tick[rank]]
        assert max(accumulate(changes)) == 4 - rank


def test_only_the_ranks_before_a_slow_edge_run_further_ahead():
    shape = Shape(4, 4, frozenset({1}))
    assert [lead(shape, rank, 32) for rank in range(4)] == [5, 4, 1, 0]


def test_the_planner_counts_the_activations_that_the_timetable_keeps():
    for ranks, turns, count, slow in product(range(2, 7), (1, 2), range(1, 20), ({0}, {1, 0}, ())):
        shape = Shape(ranks, ranks * turns, frozenset(slow))
        planned = _leads(Mock(pipeline=ranks, turns=turns), count, shape.slow_edges)
        for rank, ahead in enumerate(planned):
            assert min(ahead, turns * count) == lead(shape, rank, count)
