"""Jobs whose data was prepared into a cache of version 1, by the code of that time."""

import json
import shutil
from pathlib import Path

import pytest

from skerry.events import DataEvent
from skerry.messages.dataset import Dataset
from skerry_worker.corpus.samples.reader import Samples

WRITTEN = Path(__file__).parent / "version_1"


@pytest.fixture(autouse=True)
def old_cache(storage):
    shutil.copytree(WRITTEN / "storage", storage)


def stored(name):
    return json.loads((WRITTEN / f"{name}.json").read_text())


@pytest.mark.parametrize("name", ["fraction", "weights", "files"])
def test_a_paused_job_resumes_with_the_same_samples(storage, name):
    job = stored(name)
    dataset = Dataset(**job["dataset"])
    samples = Samples(dataset, storage)
    assert dataset.version == 1 and dataset.eval_samples > 1
    assert samples.train(0, 2 * dataset.samples).tolist() == job["train"]
    assert samples.eval(0, 99).tolist() == job["eval"]
    assert DataEvent(**dataset.model_dump()).samples == dataset.samples


def test_a_new_job_takes_none_of_its_tokens_and_leaves_them_alone(tokens, storage):
    job = stored("files")
    assert b"tide\ncomes" in bytes(id_ % 256 for row in job["train"][0] for id_ in row)
    assert b"tide  \ncomes" in bytes(tokens(job["spec"]["data"]["train"])[:-1])
    samples = Samples(Dataset(**job["dataset"]), storage)
    assert samples.train(0, 2 * job["dataset"]["samples"]).tolist() == job["train"]
