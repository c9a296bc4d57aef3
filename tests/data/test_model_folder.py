import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from skerry_worker.corpus.files.model_folder import model_folder
from skerry_worker.errors import InputError


def folder_of(name, storage="", weights=False):
    return model_folder(name, storage, field="model.name", weights=weights)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def index(*files):
    return json.dumps({"weight_map": dict(enumerate(files))}).encode()


@pytest.fixture
def use_empty_hub(monkeypatch):
    """Points the Hub client at a local server that knows no model, and returns its requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    def use():
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        return requests

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield use
        server.shutdown()


def test_a_hub_model_is_fetched_without_weights_and_then_needs_no_hub(
    monkeypatch, tmp_path, use_empty_hub
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with ThreadPoolExecutor(2) as ranks:
        [folder] = set(ranks.map(folder_of, ["distilbert/distilgpt2"] * 2))
    assert {"config.json", "tokenizer.json"} <= set(listing(folder))
    assert {path.suffix for path in folder.iterdir()} == {".json", ".txt"}
    requests = use_empty_hub()
    assert folder_of("distilbert/distilgpt2") == folder
    assert requests == []
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="is not in this node's cache"):
        folder_of("distilbert/distilgpt2", weights=True)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nobody/nothing", "is not on Hugging Face"),
        ("not/an/id", "is neither a folder nor a Hugging Face id"),
        ("/absent/model", "is not a folder"),
        (f"upload://{'0' * 64}/config.json", "is a file"),
    ],
)
def test_a_name_that_leads_nowhere_is_refused(use_empty_hub, name, cause):
    use_empty_hub()
    with pytest.raises(InputError, match=f"^model.name: .*{cause}"):
        folder_of(name)


def test_an_upload_gives_only_the_files_that_the_model_needs(upload, storage):
    needed = {"config.json": b"{}", "model.safetensors.index.json": index("a.safetensors")}
    others = dict.fromkeys(["b.safetensors", "pytorch_model.bin", "modeling.py"], b"unwanted")
    name = f"upload://{upload(needed | others | {'a.safetensors': b'weights'})}/"
    assert listing(folder_of(name, storage)) == sorted(needed)
    with ThreadPoolExecutor(4) as ranks:
        [folder] = set(ranks.map(lambda _: folder_of(name, storage, weights=True), range(4)))
    assert listing(folder) == ["a.safetensors", *needed]
    assert (folder / "a.safetensors").read_bytes() == b"weights"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"pytorch_model.bin": b"pickle"}, "has no model.safetensors"),
        ({"model.safetensors.index.json": index("a.safetensors")}, "has no a.safetensors"),
        ({"model.safetensors.index.json": index("../a.safetensors")}, "must map each weight"),
        ({"model.safetensors.index.json": index("a.bin")}, "must map each weight"),
        ({"../config.json": b"{}"}, "not a path inside the folder"),
        ({"/config.json": b"{}"}, "not a path inside the folder"),
        (b'{"config.json": "../../token"}', "is not a folder"),
        (b"\xff", "is not a folder"),
    ],
)
def test_a_bad_uploaded_folder_is_refused(upload, storage, content, cause):
    with pytest.raises(InputError, match=f"^model.name: .*{cause}"):
        folder_of(f"upload://{upload(content)}/", storage, weights=True)
