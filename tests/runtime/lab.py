"""Runs jobs on real processes and real collectives, without Ray. Ranks fork from a warm server."""

import json
import os
import random
import threading
import traceback
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import torch
from pydantic import TypeAdapter
from transformers import AutoConfig

from skerry import JobSpec
from skerry.cluster import Node
from skerry.messages.child import Heartbeat
from skerry.messages.tasks import Probe, Reported, Train
from skerry.rules.cohorts import cohorts
from skerry.spec.objective import Objective
from skerry_service import planning
from skerry_worker import tasks
from skerry_worker.errors import PeerError
from skerry_worker.runtime import reference
from skerry_worker.runtime.models.blueprint import auto_class
from tests.runtime.models import tiny
from tests.runtime.pool import Pool

TOLERANCE = 1e-4


@dataclass
class Run:
    job: Train
    events: list = field(default_factory=list)
    results: dict = field(default_factory=dict)
    """What each rank's body returned."""

    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def curve(self, key="loss"):
        """Of a step that was done again, the latest."""
        return list({event["step"]: event[key] for event in self.of("step")}.values())

    @property
    def from_step(self):
        return self.of("ready")[-1]["from_step"]

    @property
    def parameters(self):
        return tasks.run(Probe(spec=self.job.spec, storage=self.job.storage)).parameters

    @property
    def warnings(self):
        return [event["message"] for event in self.of("warning")]

    def model(self):
        loader = auto_class(type(AutoConfig.from_pretrained(self.job.output)))
        model, report = loader.from_pretrained(
            self.job.output, dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values())
        return model


def training(spec, plan, storage, stem):
    """The first attempt of a job, whose folders' names begin with `stem`."""
    return Train(
        spec=spec,
        plan=plan,
        storage=str(storage),
        dataset=tasks.dataset_of(spec, str(storage)),
        checkpoints=f"{stem}-checkpoints",
        output=f"{stem}-model",
    )


class RankError(Exception):
    def __init__(self, message, run):
        super().__init__(message)
        self.run = run


class Lab:
    steps = 10

    def __init__(self, folder, device="cpu", pool=None):
        """With a `pool`, jobs that run `tasks.run` or a `tidy` body reuse their processes."""
        self.device, self.pool = device, pool
        self.folder = Path(folder)
        self.storage = str(self.folder / "storage")
        self.corpus = self.write_rows("corpus.jsonl", _stories())
        self.pairs = self.write_rows("pairs.jsonl", _pairs())
        self._references = {}
        self._jobs = 0

    def write_rows(self, name, rows):
        path = self.folder / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    def spec(self, **sections):
        """A few steps with clipping at work, on samples of unequal target counts."""
        spec = {
            "model": {"config": tiny("llama")},
            "data": {"train": self.corpus, "eval": 0.03, "seq_len": 25},
            "train": {"steps": self.steps, "global_batch_size": 8, "device_microbatch_size": 2},
            "optimizer": {"lr": 1e-3, "eps": 1e-6, "warmup_steps": 2, "clip_grad_norm": 0.5},
            "distopt": {"bucket_cap_mb": 0.03},
            "checkpoint": {"every": None},
        }
        if "objective" in sections and _reads_pairs(sections["objective"]):
            spec["data"] |= {"train": self.pairs, "eval": 0.1}
        for name, section in sections.items():
            is_whole = name in ("model", "lora", "objective")
            spec[name] = section if is_whole else {**spec.get(name, {}), **section}
        return JobSpec.parse(spec)

    def job(self, blocks=None, **sections):
        """`blocks` gives each block's slots. By default there is one, large enough."""
        spec = self.spec(**sections)
        kind = "gpus" if self.device == "cuda" else "cpus"
        nodes = [
            Node(id=name, address="127.0.0.1", block=name, **{kind: slots, f"free_{kind}": slots})
            for name, slots in zip("abcdefgh", blocks or [8], strict=False)
        ]
        plan = planning.plan(spec, tasks.run(Probe(spec=spec, storage=self.storage)), nodes)
        self._jobs += 1
        return training(spec, plan, self.storage, self.folder / f"job-{self._jobs}")

    def train(self, body=tasks.run, blocks=None, **sections):
        return run_ranks(self.job(blocks, **sections), body, pool=self.pool)

    def resume(self, run, body=tasks.run, blocks=None, **sections):
        """The next attempt of `run`'s job, in the layout given. Its events follow `run`'s."""
        job = replace(
            self.job(blocks, **sections),
            attempt=run.job.attempt + 1,
            checkpoints=run.job.checkpoints,
            reported=Reported(
                step=max(run.curve("step"), default=0),
                eval=max((e.step for e in run.of("eval") + run.of("sample")), default=-1),
                checkpoint=max((event.step for event in run.of("checkpoint")), default=0),
            ),
        )
        resumed = run_ranks(job, body, pool=self.pool)
        resumed.events[:0] = run.events
        return resumed

    def reference(self, job):
        spec = job.spec
        train = spec.train.steps, spec.train.global_batch_size, spec.train.seed
        blocks = cohorts(spec, job.plan)
        apart = len(blocks) > 1 and ([block.samples for block in blocks], spec.distopt)
        key = repr([spec.model, spec.lora, spec.data, spec.optimizer, spec.objective, train, apart])
        if key not in self._references:
            self._references[key] = reference.train(spec, job.dataset, self.storage, blocks)
        return self._references[key]

    def assert_reference(self, run, tolerance=TOLERANCE):
        expected = self.reference(run.job)
        clip = run.job.spec.optimizer.clip_grad_norm
        assert clip is None or max(filter(None, expected.grad_norms)) > clip, (
            "clipping must be at work"
        )
        assert_near = partial(torch.testing.assert_close, rtol=tolerance, atol=1e-12)
        assert_near(run.curve("loss"), expected.losses, msg="The loss: {}".format)
        for found, metrics in zip(run.curve("metrics"), expected.metrics, strict=True):
            if run.job.dataset.pairs:  # rewards pass through 0, where rounding can flip a winner
                flips = {"reward_accuracy": 0} if tolerance > TOLERANCE else {}
                assert_near(found | flips, metrics | flips, atol=tolerance / 5)
            else:
                assert_near({name: value for name, value in found.items() if value}, metrics)
        assert_near(run.curve("grad_norm"), expected.grad_norms, msg="The norm: {}".format)
        if expected.held_out_loss:
            assert_near(run.of("eval")[-1]["loss"], expected.held_out_loss)
        # An update moves a weight by about lr, so each wrong one would show ten times over.
        torch.testing.assert_close(
            run.model().state_dict(), expected.model.state_dict(), rtol=tolerance, atol=tolerance
        )


def served(lab, spec, job):
    """The run of a job that was submitted to a service."""
    events = list(job.events())
    output = job.wait().download(lab.folder / job.id)
    return Run(replace(training(spec, job.plan, lab.storage, output), output=str(output)), events)


def run_ranks(job, body, timeout=240, patient=False, pool=None):
    """`body(request, emit)` runs on each rank. Raises `RankError` with the first real cause,
    at once or, if `patient`, when all ranks have ended."""
    run, ranks, errors = Run(job), {}, []
    reuse = pool and (body is tasks.run or hasattr(getattr(body, "func", body), "is_tidy"))
    pool = pool if reuse else Pool()

    def start(rank, rendezvous):
        request = replace(job, rank=rank, rendezvous=rendezvous)
        ranks[pool.start(_rank, body, request)] = rank

    start(0, None)
    try:
        while ranks and (patient or not any(is_cause for is_cause, _ in errors)):
            ready = wait(list(ranks), timeout)
            assert ready, f"ranks {sorted(ranks.values())} hang"
            for pipe in ready:
                try:
                    message = pipe.recv()
                except EOFError:
                    message = {"type": "error", "is_cause": False, "text": "died"}
                if message["type"] == "rendezvous":
                    for rank in range(1, len(job.plan.ranks)):
                        start(rank, message["address"])
                elif message["type"] == "result":
                    run.results[ranks.pop(pipe)] = message["value"]
                elif message["type"] == "error":
                    errors.append(
                        (message["is_cause"], f"rank {ranks.pop(pipe)}: {message['text']}")
                    )
                else:
                    run.events.append(message)
        if reuse and not errors:
            pool.keep()
    finally:
        pool.kill_busy()
    if errors:
        raise RankError(max(errors)[1], run)
    return run


def _rank(body, request, pipe):
    lock = threading.Lock()

    def emit(message):
        if isinstance(message, Heartbeat):
            message = {"type": "heartbeat", "rank": request.rank, **vars(message)}
        with lock:
            pipe.send(message)

    try:
        emit({"type": "result", "value": body(request, emit)})
    except Exception as error:
        is_cause = not isinstance(error, PeerError)
        emit({"type": "error", "is_cause": is_cause, "text": traceback.format_exc()})
        os._exit(0)  # as under Ray: a clean exit would wait for threads stuck in collectives


def _reads_pairs(objective):
    return TypeAdapter(Objective).validate_python(objective).reads_pairs


def _pairs():
    """Prompts from one token, sides that `seq_len` cuts, and answers that there is sense in."""
    draw = random.Random(0)

    def ids(first, most):
        return [draw.randrange(first, first + 20) for _ in range(draw.randint(1, most))]

    return [
        {"prompt_ids": ids(97, 12), "chosen_ids": ids(97, 16), "rejected_ids": ids(107, 16)}
        for _ in range(50)
    ]


def _stories():
    draw = random.Random(0)
    words = ["tide", "rock", "gull", "and", "the", "sea", "north", "isle", "of", "é"]
    return [{"text": " ".join(draw.choices(words, k=draw.randint(1, 14)))} for _ in range(120)]
