from itertools import accumulate, product

import pytest

from skerry.rules.pipeline import PipelineShape
from skerry_worker.runtime.pipeline.schedule import Action, schedule


@pytest.mark.parametrize("slow", [(), (0,), (1, 2), range(8)])
@pytest.mark.parametrize("stages_each", [1, 2])
def test_every_schedule_runs_each_action_once_and_after_its_input(stages_each, slow):
    for ranks, count, training in product(range(2, 9), range(20), [False, True]):
        shape = PipelineShape(ranks, ranks * stages_each, frozenset(slow) & {*range(ranks)})
        ticks = schedule(shape, count, training)
        when = {action: at for at, tick in enumerate(ticks) for action in tick if action}
        assert sum(map(bool, (a for tick in ticks for a in tick))) == len(when)
        assert set(when) == set(product({False, training}, range(shape.stages), range(count)))
        for action, at in when.items():
            assert when.get(action.consumer(shape.stages), len(ticks)) > at
            if action.backward:
                assert when[action._replace(backward=False)] < at
                assert when.get(Action(True, action.stage, action.microbatch - 1), -1) < at


def test_1f1b_holds_no_more_microbatches_than_there_are_stages_after_it():
    ticks = schedule(PipelineShape(4, 4), 32, True)
    for rank in range(4):
        changes = [-1 if tick[rank].backward else 1 for tick in ticks if tick[rank]]
        assert max(accumulate(changes)) == 4 - rank


def test_only_the_ranks_before_a_slow_edge_run_further_ahead():
    shape = PipelineShape(4, 4, frozenset({1}))
    assert shape.leads(32) == [5, 4, 1, 0]


def test_a_lead_counts_the_activations_that_the_schedule_keeps():
    for ranks, turns, count, slow in product(range(2, 7), (1, 2), range(1, 20), ({0}, {1, 0}, ())):
        shape = PipelineShape(ranks, ranks * turns, frozenset(slow))
        ticks = schedule(shape, count, True)
        for rank, ahead in enumerate(shape.leads(count)):
            changes = [-1 if tick[rank].backward else 1 for tick in ticks if tick[rank]]
            assert max(accumulate(changes)) == min(ahead + 1, turns * count)
