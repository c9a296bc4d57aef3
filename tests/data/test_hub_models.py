"""Fetching a model from a Hub of the test's own, which fails for a while."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from skerry import JobSpec, retries
from skerry_worker.corpus.files.model_folder import (
    OTHER_FILES,
    adapter_folder,
    model_folder,
    own_files,
    pinned_job,
)
from skerry_worker.errors import InputError

COMMIT, LATER = "c" * 40, "d" * 40
FILES = {
    name: f"{name} here".encode()
    for name in ("config.json", "model.safetensors", "LICENSE", "modeling.py", "pytorch_model.bin")
}
RESET = 0
JOB = {"model": {"name": "/model"}, "data": {"train": "/rows"}, "train": {"steps": 1}}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        part, statuses = self.server.faults
        if part in self.path and statuses:
            if status := statuses.pop():
                self.answer(status, b"")
        elif "/absent" in self.path:
            self.answer(404, b"")
        elif "/resolve/" in self.path:
            self.answer(200, self.files()[self.path.rpartition("/")[2]])
        elif "/tree/" in self.path:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
                for name, content in self.files().items()
            ]
            self.answer(200, json.dumps(tree).encode())
        else:
            self.answer(200, json.dumps({"id": "some/model", "sha": self.commit()}).encode())

    do_HEAD = do_GET

    def commit(self):
        return next((each for each in (COMMIT, LATER) if each in self.path), self.server.head)

    def files(self):
        return FILES if self.commit() == COMMIT else dict.fromkeys(FILES, b"later")

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("X-Repo-Commit", self.commit())
        self.send_header("X-Error-Code", "RevisionNotFound" * (status == 404))
        self.send_header("ETag", digest(body))
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.faults, server.head = [], ("", []), COMMIT
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("time.sleep", lambda _: None)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch(weights=True, revision=None):
    return model_folder("some/model", "", field="model.name", weights=weights, revision=revision)


def commits(**model):
    pinned = pinned_job(JobSpec.parse(JOB | {"model": model})).model
    return pinned.model_dump(exclude={"name", "tokenizer"}, exclude_defaults=True)


def test_a_pinned_adapter_keeps_its_files_when_the_branch_moves(hub, monkeypatch):
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        monkeypatch.setitem(FILES, name, b"first")
    lora = pinned_job(JobSpec.parse(JOB | {"lora": {"adapter": "some/adapter"}})).lora
    hub.head = LATER
    found = {file.name: file.read_bytes() for file in adapter_folder(lora, "").iterdir()}
    assert found == {"adapter_config.json": b"first", "adapter_model.safetensors": b"first"}


def test_a_pinned_model_keeps_its_files_when_the_branch_moves(hub, monkeypatch):
    assert commits(name="some/model") == {"revision": COMMIT}
    fetch(weights=False, revision=COMMIT)
    hub.head = LATER
    both = commits(name="some/model", tokenizer="some/other")
    assert both == {"revision": LATER, "tokenizer_revision": LATER}
    assert (fetch(revision=LATER) / "model.safetensors").read_bytes() == b"later"
    assert (fetch(revision=COMMIT) / "model.safetensors").read_bytes() == FILES["model.safetensors"]
    own = commits(name="some/model", revision=COMMIT, tokenizer="some/model")
    assert own == {"revision": COMMIT, "tokenizer_revision": COMMIT}
    with pytest.raises(InputError, match=r"^model.revision: .* no branch, tag or commit absent"):
        commits(name="some/model", revision="absent")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert commits(name="some/model") == {"revision": LATER}


@pytest.mark.parametrize("part", ["/api/", "/tree/", "/model.safetensors"])
@pytest.mark.parametrize("status", [429, 503, RESET])
def test_passing_errors_are_waited_out(hub, part, status):
    hub.faults = part, [status] * 7
    folder = fetch()
    assert not hub.faults[1]
    found = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert found == {name: FILES[name] for name in ("config.json", "model.safetensors", "LICENSE")}
    assert "LICENSE" in own_files(str(folder), folder, OTHER_FILES), "a snapshot, named by its path"


@pytest.mark.parametrize(("status", "tries"), [(503, retries.ATTEMPTS), (403, 1)])
def test_an_error_that_stays_is_told(hub, status, tries):
    hub.faults = "/api/", [status] * 100
    with pytest.raises(InputError, match=f"Hugging Face did not provide it .*{status}"):
        fetch()
    assert len(hub.requests) == tries


def test_a_node_that_is_set_offline_does_without_the_licence(hub, monkeypatch):
    (fetch() / "LICENSE").unlink()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("time.sleep", pytest.fail)
    assert (fetch() / "model.safetensors").is_file()
