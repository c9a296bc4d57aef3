"""Downloads into folders that hold something already, and to URIs."""

# ruff: noqa: F811

import sys
from pathlib import Path

import fsspec
import pytest

from skerry.faults import SkerryError
from skerry.sdk.errors import UnreachableError
from skerry.sdk.places import place_at
from skerry.sdk.replacing import replace_model
from tests.client.test_commands import skerry  # noqa: F401
from tests.service.test_s3 import environment, s3  # noqa: F401

MINE = {"notes.txt": b"mine", "data/config.json": b"mine", "other.safetensors": b"mine"}
EARLIER = dict.fromkeys(
    [
        *("config.json", "model-00001-of-00009.safetensors", "model.safetensors.index.json"),
        *("chat_template.jinja", "additional_chat_templates/tool_use.jinja", "added_tokens.json"),
        *("generation_config.json", "preprocessor_config.json", "tokenizer.model"),
    ],
    b"earlier",
)


def fill(target, files):
    for name, content in files.items():
        with fsspec.open(f"{target}/{name}", "wb") as file:
            file.write(content)


def contents(target):
    files, root = fsspec.url_to_fs(str(target))
    files.invalidate_cache()
    return {name.removeprefix(f"{root}/"): files.cat_file(name) for name in files.find(root)}


@pytest.fixture(params=["folder", "memory", pytest.param("s3", marks=pytest.mark.exhaustive)])
def target(request, tmp_path):
    if request.param == "folder":
        return str(tmp_path / "target")
    if request.param == "s3":
        request.getfixturevalue("s3")
    return f"{request.param}://bucket/{tmp_path.name}"


def test_an_earlier_model_goes_and_other_files_stay(skerry, trained, target, tmp_path):
    fill(target, MINE | EARLIER)
    assert skerry("download", trained.id, target).out.strip() == target
    assert contents(target) == MINE | contents(trained.download(tmp_path / "fresh"))
    assert not Path("s3:").exists()


def test_traces_and_metrics_go_to_the_same_places(skerry, trained, target, tmp_path):
    def fetch(folder):
        skerry("download", trained.id, folder, "--traces")
        skerry("metrics", trained.id, "--csv", f"{folder}/steps.csv", "--tensorboard", folder)
        return contents(folder)

    assert fetch(target) == fetch(f"file://{tmp_path}/fresh")
    assert len(contents(tmp_path / "fresh")) == 3


def test_a_broken_download_leaves_the_earlier_model_whole(trained, proxied, proxy, tmp_path):
    fill(tmp_path, EARLIER)
    proxy.cut = lambda request: 10 if request.path.endswith("tokenizer_config.json") else None
    with pytest.raises(UnreachableError):
        proxied.job(trained.id).download(tmp_path)
    assert {k: v for k, v in contents(tmp_path).items() if "profile" not in k} == EARLIER


def test_a_file_in_the_way_that_is_no_earlier_models_is_renamed(tmp_path):
    mine = dict.fromkeys(["README.md", "config.json", "vocab.txt", "adapter_config.json"], b"mine")
    new = dict.fromkeys(["README.md", "LICENSE", "config.json", "model.safetensors"], b"new")
    fill(tmp_path, mine | {"LICENSE": b"new", "README.md.earlier": b"older"})
    fill(tmp_path / ".draft", new)
    replace_model(place_at(tmp_path), ".draft", list(new))
    renamed = {f"{name}.earlier": content for name, content in mine.items()}
    older = {"README.md.earlier": b"older", "README.md.earlier1": b"mine"}
    assert contents(tmp_path) == new | renamed | older


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "model.safetensors"])
def test_an_adapter_replaces_an_adapter_and_destroys_no_model(tmp_path, weights):
    old = dict.fromkeys([weights.replace("model.safetensors", "config.json"), weights], b"old")
    new = dict.fromkeys(["adapter_config.json", "adapter_model.safetensors"], b"new")
    fill(tmp_path, old)
    fill(tmp_path / ".draft", new)
    replace_model(place_at(tmp_path), ".draft", list(new))
    assert contents(tmp_path) == {f"{name}.earlier": b"old" for name in old - new.keys()} | new


def test_an_exports_subfolders_replace_their_like(tmp_path):
    names = ["adapter_config.json", "adapter_model.safetensors", "base/config.json"]
    new = dict.fromkeys([*names, "base/model.safetensors"], b"new")
    fill(tmp_path, dict.fromkeys([*names, "base/model-00001-of-00002.safetensors"], b"old"))
    fill(tmp_path / ".draft", new)
    replace_model(place_at(tmp_path), ".draft", list(new))
    assert contents(tmp_path) == new


def test_an_earlier_exports_adapter_does_not_load_beside_a_model_without_one(tmp_path):
    new = dict.fromkeys(["config.json", "model.safetensors"], b"new")
    adapter = ["adapter/adapter_config.json", "adapter/adapter_model.safetensors"]
    fill(tmp_path, dict.fromkeys([*new, *adapter], b"old"))
    fill(tmp_path / ".draft", new)
    replace_model(place_at(tmp_path), ".draft", list(new))
    assert contents(tmp_path) == new | {f"{name}.earlier": b"old" for name in adapter}


def test_a_uri_that_cannot_be_written_is_refused(skerry, trained, monkeypatch):
    assert "Protocol not known" in skerry("download", trained.id, "nope://a/b", status=2).err
    with pytest.raises(SkerryError, match="Give a URI as text"):
        trained.download(Path("s3://bucket/model"))
    monkeypatch.setitem(sys.modules, "fsspec", None)
    assert "pip install s3fs" in skerry("download", trained.id, "s3://bucket/a", status=2).err
    assert not list(Path().glob("*:"))
