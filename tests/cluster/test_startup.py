"""The stub and the template of forked workers. A program that tells of itself plays Ray's."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from skerry_worker.node.ray_private import fork_workers
from tests.cluster.jobs import eventually, gone

PROGRAM = """
import os, pathlib, sys, time
import installed

if __name__ == "__main__":
    told = pathlib.Path(sys.argv[1])
    told.with_suffix(".draft").write_text(f"{os.getpid()} {installed.VERSION} {os.environ['JOB']}")
    told.with_suffix(".draft").rename(told)
    time.sleep(600)
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a worker as a raylet does. Gives the stub, and the worker's pid, version and job."""
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "installed.py").write_text("VERSION = 'old'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    parameters, stubs = SimpleNamespace(worker_path=str(tmp_path / "program.py")), []
    template = fork_workers(
        SimpleNamespace(_ray_params=parameters, get_logs_dir_path=lambda: tmp_path)
    )

    def start(job):
        told = tmp_path / job
        command = [sys.executable, parameters.worker_path, told, "--runtime-env-hash=0"]
        stubs.append(subprocess.Popen(command, env=os.environ | parameters.env_vars | {"JOB": job}))
        eventually(told.exists)
        pid, *rest = told.read_text().split()
        return stubs[-1], int(pid), rest

    yield start
    for process in (template, *stubs):
        process.kill()
        process.wait()


def test_a_forked_worker_and_its_stub_end_together_and_outlast_the_template(start):
    (first, first_pid, told), (second, second_pid, _) = start("a"), start("b")
    assert told == ["old", "a"] and first_pid != first.pid
    (template := psutil.Process(first_pid).parent()).kill()
    eventually(lambda: gone(template.pid))
    third, third_pid, _ = start("c")
    assert third_pid == third.pid
    assert not any(map(gone, (first.pid, first_pid, second.pid, second_pid)))
    first.kill()
    psutil.Process(second_pid).kill()
    eventually(lambda: gone(first_pid) and gone(second.pid))


def test_after_an_upgrade_a_worker_runs_what_is_installed(start, tmp_path):
    start("a")
    (tmp_path / "installed.py").write_text("VERSION = 'newer'")
    stub, pid, told = start("b")
    assert (pid, told) == (stub.pid, ["newer", "b"])
