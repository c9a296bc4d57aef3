"""Which tests share an xdist worker, and which go first."""

import random
from itertools import groupby

import pytest

LONGEST = (
    "tests/faults/",
    "first-service",
    "second-service",
    "tests/cluster/test_blocks.py",
    "tests/deploy/",
    "tests/runtime/test_gpu_code.py",
    "tests/cluster/",
    "tests/service/",
    "tests/client/",
    "tests/runtime/",
)
"""These start first. Most of them wait a lot, and the tests that only compute fill their gaps."""
SMALLEST = "tests/runtime/test_matrix.py"
"""Its many small groups go last, so that the workers end together."""
ONE_RIG = "tests/faults/"
FIRST_SERVICE = ("tests/cluster/", "tests/exports/", "tests/service/")


def pytest_addoption(parser):
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run tests in a random order")


@pytest.hookimpl(trylast=True)  # once pytest has deselected and ordered them
def pytest_collection_modifyitems(config, items):
    """A file stays on one worker, with its fixtures, unless its tests name groups of their own.

    Files that use `service` go to two workers, so that only two servers start.
    """
    asking = (item for item in items if "service" in item.fixturenames)
    served = {item.path for item in asking if not hasattr(item.module, "service")}  # not its own
    groups = {}
    for item in items:
        group = item.nodeid.partition("::")[0]
        if own := item.get_closest_marker("xdist_group"):
            groups[item] = f"{group}/{own.args[0]}"
            continue
        if group.startswith(ONE_RIG):
            group = ONE_RIG
        elif item.path in served:
            group = "first-service" if group.startswith(FIRST_SERVICE) else "second-service"
        groups[item] = group
        item.add_marker(pytest.mark.xdist_group(group))
    if (seed := config.getoption("shuffle")) is not None:
        items[:] = _shuffled(items, random.Random(seed))
    elif hasattr(config, "workerinput"):
        items.sort(key=lambda item: (_urgency(groups[item]), groups[item]))


def _urgency(group):
    if group.startswith(SMALLEST):
        return len(LONGEST) + 1
    return next((at for at, start in enumerate(LONGEST) if group.startswith(start)), len(LONGEST))


def _shuffled(items, draw):
    """The files, and the tests in each. Mixing files would only start their fixtures again."""
    files = [list(tests) for _, tests in groupby(sorted(items, key=_path), _path)]
    draw.shuffle(files)
    return [item for tests in files for item in draw.sample(tests, len(tests))]


def _path(item):
    return item.path
