"""What the benchmarks of recovery share: a service in the two-block rig, and a small model."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from benchmarks.workload import LLAMA_500K, small_workload
from skerry import Client
from tests.rigs.blocks import two_blocks
from tests.service.process import ServerProcess


@contextmanager
def service_on_blocks(**settings):
    """Yields the rig, a client and the workload."""
    with (
        mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[1])),
        tempfile.TemporaryDirectory() as folder,
        two_blocks(**settings) as rig,
        rig.inside(),
    ):
        workload = small_workload(Path(folder)).write(LLAMA_500K)
        options = ("--ray-address", rig.address, "--data-root", folder)
        with ServerProcess(Path(folder, "home"), *options) as server:
            yield rig, Client(server.url, server.token), workload
