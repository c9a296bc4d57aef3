"""A second driver of Skerry's own Ray, which the tests' process must not become."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import ray
from ray._private import state

from skerry_service.cluster.head import CALM, QUIET, credentials
from tests.cluster.jobs import ROOT


@contextmanager
def driver_of(head):
    """Gives a way to call functions there."""
    settings = CALM | QUIET | credentials(head.token) | {"PYTHONPATH": ROOT}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, settings):  # Ray reads these when it is imported
            pool.submit(_connect, head.address).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def living_actors():
    """The pid of each, by its name."""
    return {row["Name"]: row["Pid"] for row in state.actors().values() if row["State"] != "DEAD"}


def _connect(address):
    ray.init(address, log_to_driver=False)
