"""`skerry run` as a process of its own, with its own Ray."""

import json
import os
import re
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
            [sys.executable, "-m", "skerry", *arguments],
            cwd=tmp_path,
            env=os.environ | {MARK: str(tmp_path), "SKERRY_HOME": str(tmp_path / "home")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    yield start
    for process in descendants(tmp_path):
        with suppress(psutil.Error):
            process.kill()


def test_ctrl_c_pauses_a_run_and_the_command_that_it_prints_finishes_it(start, tmp_path):
    run = start("run", "specs/job.json", "--output", "model", "--set", "train.steps=1000000")
    assert any(line.startswith("step 2/") for line in run.stdout), run.stderr.read()
    assert len(descendants(tmp_path)) > 3
    for _ in range(2):
        os.killpg(run.pid, signal.SIGINT)
        time.sleep(0.2)
    _, notes = run.communicate(timeout=60)
    assert run.returncode == 130
    assert survivors(tmp_path) == []

    last = int(re.search(r"is paused at step (\d+)", notes)[1]) + 2
    command = re.search(r"skerry (resume \S+)", notes)[1].split()
    refused = start(*command, "--set", "train.seed=1")
    assert refused.communicate(timeout=60)[1].startswith("train.seed: ") and refused.returncode == 2

    # More workers than a run has slots by default.
    run = start(*command, "--json", "--set", f"train.steps={last}", "--set", "parallel.data=5")
    out, notes = run.communicate(timeout=240)
    events = [json.loads(line) for line in out.splitlines()]
    assert (run.returncode, events[-1]["state"]) == (0, "succeeded"), notes
    assert [e["step"] for e in events if e["type"] == "step"] == list(range(1, last + 1))
    assert (tmp_path / "model/config.json").is_file()
    assert survivors(tmp_path) == [] and not any((tmp_path / "home").iterdir())


@pytest.mark.exhaustive
def test_a_run_that_fails_before_its_first_step_leaves_nothing(start, tmp_path):
    (tmp_path / "rows.jsonl").write_text("not JSON\n")
    run = start("run", "specs/job.json", "--set", "data.train=rows.jsonl")
    assert "rows.jsonl, line 1" in run.communicate(timeout=240)[0] and run.returncode == 1
    assert survivors(tmp_path) == [] and not any((tmp_path / "home").iterdir())
