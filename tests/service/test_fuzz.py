"""Schemathesis against every route of a real server, which can reach no other host."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from skerry_service.api.examples.requests import CORPUS, SPECS
from tests.service.jobs import MODEL, Jobs, faults
from tests.service.process import ROOT, ServerProcess

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "ignored_auth",
    "allow_header_conformance",
)
TOO_MANY = 64
LIMITS = "--max-upload", "2TB", "--max-rate", 3000, "--max-queued", 20_000
"""Above the defaults, so that they keep no request from its route."""


@contextmanager
def served(folder, database_url):
    reach = "--data-root", folder / "data", "--allow-uri", "s3://shelf/open"
    (folder / "data").mkdir()
    server = ServerProcess(
        folder / "home", "--database", database_url, "--slots", 2, *reach, *LIMITS
    )
    server.environment["HF_HUB_OFFLINE"] = "1"  # any generated word can be a model's id
    with server, Jobs(server, folder / "data") as jobs:
        yield jobs


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    with served(folder, f"sqlite:///{folder}/skerry.db") as jobs:
        yield jobs


def real_things(jobs):
    """What fuzz_hooks.py puts into requests."""
    jobs.upload(CORPUS.encode())
    trained = jobs.api.post("/jobs", json=SPECS["new"]["value"]).raise_for_status().json()["id"]
    broken = jobs.corpus.with_name("broken.jsonl")
    broken.write_text("{\n")
    failed, *changing = (jobs.submit(data={"train": str(broken)}) for _ in range(2))
    changing += [jobs.submit(workers=TOO_MANY) for _ in range(3)]
    jobs.cancel(changing[-1])
    jobs.pause(changing[-2])
    assert [jobs.finished(id_)["state"] for id_ in (trained, failed)] == ["succeeded", "failed"]
    return {
        "resting": [trained, trained, failed],
        "changing": changing,
        "spare": [jobs.submit(workers=TOO_MANY), jobs.cancel(jobs.submit(workers=TOO_MANY))["id"]],
        "model": {"config": MODEL},
        "corpus": str(jobs.corpus),
        "broken": str(broken),
    }


def fuzz(jobs, folder, *options):
    server, real = jobs.server, real_things(jobs)
    run = subprocess.run(
        [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"),
            *("--header", f"Authorization: Bearer {server.token}", "--seed", "1"),
            *("--checks", ",".join(CHECKS), "--request-timeout", "120", "--no-shrink"),
            *("--suppress-health-check", "all", "--generation-database", "none", *options),
        ],
        cwd=folder,
        env=os.environ
        | {
            "SKERRY_FUZZ": json.dumps(real),
            "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzz_hooks.py")),
            "HYPOTHESIS_STORAGE_DIRECTORY": f"{ROOT}/.hypothesis",  # for its tables of Unicode
            "no_proxy": "*",
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(run.stdout)
    assert "Traceback" not in server.log.read_text(), server.log.read_text()
    assert run.returncode == 0


def test_the_options_of_serve_set_its_limits(jobs):
    given = {"upload_bytes": 2 * 10**12, "requests_per_s": 3000, "queued_jobs": 20_000}
    assert jobs.api.get("/limits").json().items() >= given.items()


def test_a_uri_beside_the_allowed_one_is_refused(jobs):
    spec = jobs.spec(steps=0, data={"train": "s3://shelf/open-2/a", "eval": "s3://shelf/open/a"})
    found = faults(jobs.api.post("/jobs", json=spec))
    assert "(s3://shelf/open/)" in found["data.train"] and "data.eval" not in found


def test_no_generated_request_gets_a_server_error_or_an_undocumented_answer(jobs, tmp_path):
    fuzz(jobs, tmp_path, "--phases", "examples,fuzzing", "--max-examples", "10")


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
def test_nor_does_any_of_a_long_run_with_boundary_values_and_sequences(tmp_path, database_url):
    with served(tmp_path, database_url) as jobs:
        fuzz(jobs, tmp_path, "--max-examples", "100", "--continue-on-failure")
