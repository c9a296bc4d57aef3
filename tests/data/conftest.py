import hashlib
import json

import pytest

from skerry.spec import JobSpec
from skerry_worker.data.prepare import prepare
from skerry_worker.data.samples import Samples


@pytest.fixture(autouse=True)
def private_node_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("skerry_worker.storage.node_cache", lambda: tmp_path / "node")
    monkeypatch.setattr("skerry_worker.inputs.node_cache", lambda: tmp_path / "node")


@pytest.fixture
def storage(tmp_path):
    return str(tmp_path / "storage")


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text, or a list of JSONL rows, and returns the file's path."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def upload(write):
    """Stores a file, or a dict of files as a folder, and returns its hash."""

    def upload(content):
        if isinstance(content, dict):
            content = json.dumps({name: upload(file) for name, file in content.items()}).encode()
        sha256 = hashlib.sha256(content).hexdigest()
        write(f"storage/files/{sha256}", content)
        return sha256

    return upload


@pytest.fixture
def load(storage):
    """Prepares a job's data, and returns its dataset document and its samples."""

    def load(source, *, model=None, train=None, vocab_size=257, storage=storage, **data):
        spec = {
            "model": model or {"config": {"model_type": "llama"}},
            "data": {"train": source, "seq_len": 8, "shuffle": False} | data,
            "train": train or {"steps": 1},
        }
        dataset = prepare(JobSpec.parse(spec).model_dump(mode="json"), storage, vocab_size)
        return dataset, Samples(json.loads(json.dumps(dataset)), storage)

    return load


@pytest.fixture
def tokens(load):
    """All the tokens that some sources give, in order and without padding."""

    def tokens(source, **settings):
        dataset, samples = load(source, **settings)
        return samples.train(0, dataset["samples"])[0].ravel()[: dataset["tokens"]].tolist()

    return tokens
