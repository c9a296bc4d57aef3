import json
import os
import re
import tracemalloc
from pathlib import Path

import pytest

from skerry import SpecError
from skerry.sdk import uploads
from skerry.sdk.io import finish
from skerry.sdk.local import folder_files
from tests.client.specs import never_starts, tiny
from tests.data.sources import files_of


@pytest.fixture
def shelf(tmp_path, monkeypatch):
    """The working folder. Its name would be a glob, and its files are new to the service."""
    folder = tmp_path / "set [1]"
    for name in ("b.txt", "a 10%.txt", "a/z.txt", "a-b/y.txt", ".hidden.txt", "a/.git/x.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(folder / name))
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize(
    "train",
    ["b.txt", ".", "*.txt", "**/*.txt", "a*", ["b.txt", {"path": "a*", "weight": 2}, "a", "b.txt"]],
)
def test_uploads_give_the_files_that_reading_in_place_would(client, service, shelf, train):
    def contents(upload):
        job = client.submit(never_starts(train), upload=upload).cancel()
        assert ("upload://" in str(job.spec["data"]["train"])) == upload
        sources = files_of(job.spec["data"]["train"], str(service.storage))
        return [Path(source.uri).read_text() for source in sources]

    assert contents(upload=True) == contents(upload=False)


def test_a_file_is_sent_once_until_it_changes(proxied, proxy, shelf):
    for text in (f"first in {shelf}", f"first in {shelf}", f"second in {shelf}"):
        Path("b.txt").write_text(text)
        proxied.submit(never_starts(["b.txt", "b.txt"])).cancel()
    assert [put.body.split()[0] for put in proxy.seen("PUT", "/files")] == [b"first", b"second"]


def test_a_local_model_trains_on_and_a_plan_sends_no_weights(
    trained, proxied, proxy, shelf, corpus
):
    trained.download("base")
    Path("base/optimizer.pt").write_text("never loaded")
    spec = tiny([corpus, "b.txt"], steps=1, model={"name": "base", "tokenizer": "base"})

    assert proxied.plan(spec).parallel.data == 1
    planned = b"".join(put.body for put in proxy.seen("PUT", "/files"))
    assert b'.safetensors": "' not in planned
    assert str(shelf).encode() not in planned

    job = proxied.submit(spec).wait(timeout=240)
    assert job.state == "succeeded", job.reason
    folder = job.spec["model"]["name"].split("/")[2]
    sent = json.loads(proxy.seen("PUT", folder)[0].body)
    assert set(sent) == {each.path for each in trained.artifacts() if "profile" not in each.path}


def test_of_an_adapters_folder_even_a_plan_sends_the_adapter_and_no_model(tmp_path):
    wanted = {"adapter_config.json", "adapter_model.safetensors"}
    for name in (*wanted, "model.safetensors", "optimizer.pt", "trainer_state.json"):
        (tmp_path / name).touch()
    assert {file.name for file in folder_files("lora.adapter", tmp_path, weights=False)} == wanted


def test_a_mistyped_path_is_told_as_missing_here(client, shelf):
    with pytest.raises(
        SpecError, match=r"data\.train: there is nothing at .*c\.txt on this machine"
    ):
        client.submit(tiny("c.txt"))


def test_an_empty_folder_is_refused(client, tmp_path):
    with pytest.raises(SpecError, match=r"data\.train: the folder .* holds no file"):
        client.submit(tiny(tmp_path))


def test_a_link_out_of_a_data_folder_is_refused(client, shelf, corpus):
    Path("a/link.txt").symlink_to(corpus)
    with pytest.raises(SpecError, match=r"data\.train: .*link\.txt leads out of"):
        client.submit(tiny("a"))


def test_a_folder_that_the_service_has_costs_no_request_for_each_file(
    proxied, proxy, tmp_path, monkeypatch
):
    monkeypatch.setattr("skerry.sdk.uploads.ASKED_AT_ONCE", 8)
    for number in range(20):
        (tmp_path / f"{number}.txt").write_text(f"{tmp_path} {number // 2}")
    for _ in range(2):
        proxied.submit(never_starts(tmp_path)).cancel()
    assert len(proxy.seen("PUT", "/files")) == 10 + 1
    assert len(proxy.seen("POST", "/files/missing")) == 2 * (3 + 1)


@pytest.mark.parametrize("text", ["other", "longer by now", "less"])
def test_a_file_that_changes_while_it_is_sent_is_named(client, tmp_path, monkeypatch, text):
    (file := tmp_path / "a.txt").write_text(f"{tmp_path} first")
    os.utime(file, (0, 0))
    measure = uploads._measure

    def measure_then_change(content):
        measured = measure(content)
        file.write_text(f"{tmp_path} {text}")
        return measured

    monkeypatch.setattr(uploads, "_measure", measure_then_change)
    with pytest.raises(SpecError, match=r"data\.train: .*a\.txt changed while it was sent"):
        client.submit(never_starts(file))


def test_an_upload_streams_on_both_sides(client, service, tmp_path):
    with (file := tmp_path / "large.txt").open("wb") as large:
        large.write(bytes(tmp_path))
        large.truncate(128 * 2**20)
    server = Path(f"/proc/{service.process.pid}")

    def peak_kb():
        return int(re.search(r"VmHWM:\s+(\d+)", (server / "status").read_text())[1])

    spec, before = {"data": {"train": str(file)}}, peak_kb()
    tracemalloc.start()
    try:
        finish(uploads.Uploader(client._async._connection).upload(spec))
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()
    assert peak_kb() - before < 32 * 2**10
    sha256 = spec["data"]["train"].split("/")[2]
    assert service.api.head(f"/files/{sha256}").headers["content-length"] == str(128 * 2**20)
    service.api.delete(f"/files/{sha256}").raise_for_status()
