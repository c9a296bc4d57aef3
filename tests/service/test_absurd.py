"""Sizes that no job has are refused at once, wherever the spec is first read."""

import json
import subprocess
import sys

import pytest

from skerry.faults import SpecError
from skerry.job import JobState
from skerry.spec import JobSpec
from skerry_service.planning import plan
from tests.cluster.samples import DATASET
from tests.planning.cases import LLAMA_8B, SMALL, cluster, job
from tests.service.jobs import MODEL, faults

BILLION = 10**9
ABSURD = [
    ("train.steps", {"train": {"steps": BILLION}}),
    ("train.steps", {"train": {"steps": 10**400}}),
    ("train.epochs", {"train": {"epochs": 1e9}}),
    ("train.global_batch_size", {"train": {"steps": 1, "global_batch_size": BILLION}}),
    (
        "train.global_batch_size",
        {
            "train": {"steps": 1, "global_batch_size": 2**22},
            "data": {"train": "a", "seq_len": 8192},
        },
    ),
    ("data.seq_len", {"data": {"train": "a", "seq_len": BILLION}}),
    ("resources.workers", {"resources": {"workers": BILLION}, "parallel": "auto"}),
    *((f"parallel.{name}", {"parallel": {name: BILLION}}) for name in ("data", "tensor")),
    *((f"parallel.{name}", {"parallel": {name: BILLION}}) for name in ("pipeline", "sequence")),
    ("parallel", {"parallel": {"data": 1000, "tensor": 1000, "pipeline": 1000}}),
    (
        "train.device_microbatch_size",
        {"train": {"steps": 1, "device_microbatch_size": 2e-6}, "parallel": "auto"},
    ),
    ("train.profile", {"train": {"steps": 1, "profile": list(range(1, 1000))}}),
]
BASE = {"model": {"config": MODEL}, "data": {"train": "a"}, "train": {"steps": 1}}

CAPPED = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from skerry import Client, SpecError
from skerry.cli import main

for field, path in json.load(sys.stdin):
    for command in ["submit"], ["run"], ["plan"], ["plan", "--cluster", "2x8xH100"]:
        with contextlib.redirect_stderr(io.StringIO()) as said:
            try:
                main([*command, path])
            except SystemExit as stop:
                assert stop.code == 2, (command, field)
        assert f"{field}: " in said.getvalue(), (command, field, said.getvalue())
try:
    Client().submit({"data": {"train": ["a"] * 10**6}})
except SpecError as error:
    print(error)
"""


def test_the_client_refuses_with_little_memory_and_time(service, tmp_path):
    cases = [(field, str(tmp_path / f"{number}.json")) for number, (field, _) in enumerate(ABSURD)]
    for number, (_, sections) in enumerate(ABSURD):
        (tmp_path / f"{number}.json").write_text(json.dumps(BASE | sections))
    done = subprocess.run(
        [sys.executable, "-c", CAPPED],
        input=json.dumps(cases),
        env=service.environment | {"SKERRY_URL": service.url},
        capture_output=True,
        text=True,
    )
    assert "data.train: 1,000,000 sources are over the limit" in done.stdout, done.stderr


def test_the_server_refuses_at_submit_in_a_plan_and_on_resume(jobs):
    jobs.cancel(job_id := jobs.submit(workers=64))
    for field, sections in ABSURD:
        for route in ("/jobs", "/plans", "/plans?cluster=2x8xH100", f"/jobs/{job_id}/resume"):
            body = sections if "resume" in route else jobs.spec() | sections
            assert field in faults(jobs.api.post(route, json=body)), route


def test_the_largest_real_runs_are_not_refused():
    train = {"steps": 100_000_000, "global_batch_size": 2**20, "eval_every": BILLION}
    data = {"train": "a", "eval": 0.1, "seq_len": 2**14}
    parallel = {"data": 1024, "tensor": 8, "pipeline": 16}
    spec = JobSpec.parse(BASE | {"train": train, "data": data, "parallel": parallel})
    assert spec.train.steps == train["steps"]


def test_epochs_are_measured_once_the_data_is_read(store):
    spec = job(train={"steps": None, "epochs": 10**6})
    job_id = store.create(spec, "Waiting.").id
    with pytest.raises(SpecError, match=r"train\.epochs: .* 625,000,000 steps, over the limit"):
        store.set_dataset(job_id, DATASET.model_copy(update={"samples": 10_000}))
    assert (store.get(job_id).state, store.get(job_id).dataset) == (JobState.QUEUED, None)


def test_buckets_may_be_tiny_but_not_countless():
    spec, nodes = job(distopt={"bucket_cap_mb": 1e-9}), cluster([1])
    assert plan(spec, SMALL, nodes).bucket_cap_mb == 1e-9
    with pytest.raises(SpecError, match=r"distopt\.bucket_cap_mb: .* buckets"):
        plan(spec, LLAMA_8B, nodes)
