"""Jobs with scripted faults, on a real service in the two-block rig."""

import signal
import uuid
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import psutil
import pytest

from skerry import Client
from tests.service.process import eventually

STEPS = 24
MODEL = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def skerries(lines):
    return "".join(f"Skerry {n} lies {n * n} m out.\n" for n in range(lines))


class Fault(NamedTuple):
    action: Callable
    """Is given the `Run` and the rank's process. The rank waits until it returns."""
    rank: int
    moment: str
    """`forward`, `backward`, `update`, `copy` or `save` of a step, or the `start` of an attempt."""
    step: int


class Lab:
    def __init__(self, server, rig):
        self.server, self.rig = server, rig
        self.client = Client(server.url, server.token)
        self.corpus, self.held_out = server.home / "corpus.txt", server.home / "held-out.txt"
        self.corpus.write_text(skerries(200))
        self.held_out.write_text(skerries(16))

    @cached_property
    def undisturbed(self):
        return self.run()

    @contextmanager
    def server_away(self):
        self.server.stop(signal.SIGKILL)
        yield
        self.server.command += ["--port", self.server.url.rpartition(":")[2]]
        self.server.start()

    def run(self, *faults, **sections):
        name = uuid.uuid4().hex
        folder = self.server.storage / "faults" / name
        folder.mkdir(parents=True)
        places = [folder / f"{fault.rank}-{fault.moment}-{fault.step}" for fault in faults]
        for place in places:
            place.touch()
        spec = {
            "name": name,
            "model": {"config": MODEL},
            "data": {"train": str(self.corpus), "eval": str(self.held_out), "seq_len": 32},
            "train": {"steps": STEPS, "eval_every": 12, "device_microbatch_size": 2},
            "optimizer": {"lr": 1e-3},
            "distopt": {"bucket_cap_mb": 0.05},
            "parallel": {"data": 4},
            "checkpoint": {"every": 10},
            "recovery": {"max_restarts": 1},
        }
        run = Run(self, self.client.submit(spec | sections, upload=False), folder)
        try:
            for fault, place in zip(faults, places, strict=True):
                run.until(lambda _, place=place: place.read_text())
                fault.action(run, psutil.Process(int(place.read_text())))
                place.unlink()
            run.job.wait(120)
        except BaseException:
            if not run.job.refresh().finished_at:
                run.job.cancel()
            raise
        return run


@dataclass
class Run:
    lab: Lab
    job: object
    folder: object

    def until(self, condition):
        def holds():
            found = condition(self.job.refresh())
            assert found or not self.job.finished_at, (self.job.state, self.job.reason)
            return found

        return eventually(holds)

    def events(self, kind):
        return [event for event in self.job.events() if event.type == kind]

    def curve(self):
        assert self.job.state == "succeeded", self.job.reason
        steps = self.job.metrics()
        assert [event.step for event in steps] == list(range(1, STEPS + 1))
        return [(event.loss, event.grad_norm) for event in steps]

    def result(self):
        """All that must not depend on faults."""
        model = self.lab.server.storage / "jobs" / self.job.id / "model"
        weights = [file.read_bytes() for file in sorted(model.glob("*.safetensors"))]
        curve = self.curve()
        assert weights
        return curve, {event.step: event.loss for event in self.events("eval")}, weights

    def steps_redone(self):
        """Steps that were finished twice."""
        return len(self.events("step")) - STEPS

    def follows(self, other, first, last):
        """Whether these steps agree as far as another layout's can."""
        ours, theirs = (run.curve()[first - 1 : last] for run in (self, other))
        return all(a == pytest.approx(b, rel=1e-4) for a, b in zip(ours, theirs, strict=True))
