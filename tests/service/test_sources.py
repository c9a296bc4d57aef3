import hashlib
import json

import pytest

from skerry.faults import SpecError
from skerry_service.errors import StartError
from skerry_service.sources import Sources
from skerry_service.storage import Storage

ABSENT = "0" * 64


@pytest.fixture(params=["folder", "memory"])
def storage(request, tmp_path):
    return Storage(f"{'memory:/' if request.param == 'memory' else ''}{tmp_path}/storage")


@pytest.fixture
def check(tmp_path):
    for name in ("root/good/a.txt", "root/odd1.txt", "root-2/b.txt", "private/secret.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "root/leaky/deep").mkdir(parents=True)
    (tmp_path / "root/leaky/deep/link.txt").symlink_to(tmp_path / "private/secret.txt")
    (tmp_path / "root/odd[1].txt").symlink_to(tmp_path / "private/secret.txt")
    (tmp_path / "root/door").symlink_to(tmp_path / "private")
    (tmp_path / "root/good/loop").symlink_to(tmp_path / "root/good")
    sources = Sources(Storage(str(tmp_path / "storage")), [tmp_path / "root"])

    def check(name, section="data", key="train"):
        faults, _ = sources.check({section: {key: name.replace("TMP", str(tmp_path))}})
        return "".join(map(str, faults))

    return check


def put(storage, content, sha256=None):
    sha256 = sha256 or hashlib.sha256(content).hexdigest()
    incoming = storage.receive(sha256)
    try:
        incoming.write(content)
        assert storage.upload_size(sha256) is None
        incoming.commit()
    finally:
        incoming.close()
    return sha256


@pytest.mark.parametrize("path", ["good", "good/a.txt", "good/*.txt", "leaky/../good/**/*.txt"])
def test_files_folders_and_globs_under_a_data_root_are_reached(check, path):
    assert check(f"TMP/root/{path}") == ""


@pytest.mark.parametrize(
    "path",
    [
        "private/secret.txt",
        "private/absent.txt",
        "root-2/b.txt",
        "root/../private/secret.txt",
        "root/door/secret.txt",
        "root/leaky",
        "root/*/secret.txt",
        "root/odd[1].txt",
        "*/secret.txt",
    ],
)
def test_nothing_outside_the_data_roots_is_reached(check, path):
    assert "leads outside the server's --data-root" in check(f"TMP/{path}")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("TMP/root/absent.txt", "finds nothing"),
        ("TMP/root/*.jsonl", "finds nothing"),
        ("TMP/root/*/../good/a.txt", "after a wildcard"),
        ("corpus.txt", "an upload:// or an absolute path"),
        ("file://TMP/private/secret.txt", "an upload:// or an absolute path"),
        ("upload://abc/a.txt", "malformed"),
        (f"upload://{ABSENT}/../a.txt", "malformed"),
        (f"upload://{ABSENT}/a.txt", "has not been uploaded"),
    ],
)
def test_a_source_that_cannot_be_read_says_why(check, name, message):
    assert message in check(name)


def test_a_model_is_a_hub_id_or_a_folder(check):
    assert check("org/model-1.5", "model", "name") == check("bytes", "model", "tokenizer") == ""
    assert "not a Hugging Face id" in check("../private", "model", "name")
    assert "not a folder" in check("TMP/root/good/a.txt", "model", "name")
    assert "leads outside" in check("TMP/private", "model", "tokenizer")
    assert "leads outside" in check("TMP/private", "lora", "adapter")
    assert "not been uploaded" in check(f"upload://{'0' * 64}/", "lora", "adapter")


def test_a_folder_upload_needs_each_of_its_files(storage):
    def check(members):
        folder = put(storage, json.dumps(members).encode())
        return folder, *Sources(storage, []).with_uploads(set).check(
            {"data": {"eval": [f"upload://{folder}/"]}}
        )

    file = put(storage, b"text")
    folder, faults, needed = check({"sub/a.txt": file})
    assert (faults, needed) == ([], {folder, file})
    assert "b.txt of upload://" in check({"a.txt": file, "b.txt": ABSENT})[1][0].message
    for members in ({"../a.txt": file}, {"/a.txt": file}, {"a.txt": "../layout.json"}, [], {}):
        assert "is not a folder" in check(members)[1][0].message


def test_an_upload_with_another_hash_is_not_kept(storage):
    with pytest.raises(SpecError, match="the body's SHA-256 is"):
        put(storage, b"text", ABSENT)
    assert storage.upload_size(ABSENT) is None


def test_storage_from_a_newer_version_is_refused(tmp_path):
    (tmp_path / "layout.json").write_text('{"version": 99}')
    with pytest.raises(StartError, match="layout 99, from a newer Skerry"):
        Storage(str(tmp_path))


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("s3://shelf/open", ""),
        ("s3://shelf/open/**/*.jsonl", ""),
        ("hf://datasets/org/set@refs%2Fconvert%2Fparquet/", ""),
        ("s3://shelf/open-2/a.txt", "add an --allow-uri"),
        ("s3://shelf/open*/a.txt", "add an --allow-uri"),
        ("s3://shelf/open/../closed/a.txt", "plain address"),
        ("s3://shelf/open/%2e%2e/closed/a.txt", "plain address"),
        ("s3://shelf/open/a.txt::file:///a.txt", "plain address"),
        ("s3://own/corpus/a.txt", ""),
        ("s3://own/*/files", "the server's storage"),
        ("s3://own/skerry", "the server's storage"),
        (f"s3://own/skerry/files/{ABSENT}", "the server's storage"),
        ("gs://shelf/open/a.txt", "not an s3:// or hf:// URI"),
    ],
)
def test_a_uri_must_be_under_one_that_the_operator_allows(tmp_path, uri, message):
    storage = Storage(str(tmp_path))
    storage.uri = "s3://own/skerry"
    sources = Sources(storage, [], ["s3://shelf/open/", "s3://own/", "hf://"])
    told = "".join(map(str, sources.check({"data": {"train": uri}})[0]))
    assert message in told and bool(told) == bool(message)
    assert "it has none" in str(Sources(storage, []).check({"data": {"eval": "hf://a/b"}})[0])
