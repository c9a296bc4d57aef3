from itertools import accumulate, product

import pytest

from skerry_worker.pipeline.timetable import Action, Shape, timetable


@pytest.mark.parametrize(("stages_each", "slow_link"), [(1, False), (1, True), (2, False)])
def test_every_timetable_runs_each_action_once_and_after_its_input(stages_each, slow_link):
    for ranks, count, training in product(range(2, 9), range(20), [False, True]):
        shape = Shape(ranks, ranks * stages_each, slow_link)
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


def test_interleaving_halves_the_bubble():
    plain = len(timetable(Shape(4, 4), 8, True)) - 2 * 8
    interleaved = len(timetable(Shape(4, 8), 8, True)) / 2 - 2 * 8  # its ticks are half as long
    assert (plain, interleaved) == (6, 3)
