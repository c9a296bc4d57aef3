"""`skerry run` as a process of its own, with its own Ray."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.client.specs import TEXT, tiny

MARK = "SKERRY_TEST_RUN"


def descendants(folder):
    """Found by their environment, since Ray's head leaves its parent's session."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == str(folder):
                found.append(process)
    return found


def survivors(folder):
    deadline = time.monotonic() + 10
    while (left := descendants(folder)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


@pytest.fixture
def start(tmp_path):
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/corpus.txt").write_text(TEXT)
    (tmp_path / "specs/job.json").write_text(json.dumps(tiny("corpus.txt")))

    def start(*arguments):
        return subprocess.Popen(
            [sys.executable, "-m", "skerry", "run", "specs/job.json", *arguments],
            cwd=tmp_path,
            env=os.environ | {MARK: str(tmp_path)},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    yield start
    for process in descendants(tmp_path):
        with suppress(psutil.Error):
            process.kill()


def test_run_trains_on_more_workers_than_its_default_and_saves_the_model(start, tmp_path):
    run = start("--json", "--output", "model", "--set", "parallel.data=5")
    out, _ = run.communicate(timeout=240)
    events = [json.loads(line) for line in out.splitlines()]
    assert (run.returncode, events[-1]["state"]) == (0, "succeeded")
    assert [event["step"] for event in events if event["type"] == "step"] == [1, 2, 3, 4]
    assert (tmp_path / "model/config.json").is_file()
    assert survivors(tmp_path) == []


def test_ctrl_c_pressed_twice_leaves_no_process(start, tmp_path):
    run = start("--set", "train.steps=1000000")
    assert any(line.startswith("step 2/") for line in run.stdout)
    assert len(descendants(tmp_path)) > 3
    for _ in range(2):
        os.killpg(run.pid, signal.SIGINT)
        time.sleep(0.2)
    run.communicate(timeout=60)
    assert run.returncode == 130
    assert survivors(tmp_path) == []
