from pathlib import Path

import pytest

from skerry_worker.errors import InputError
from tests.data.sources import files_of

FILES = ["b.txt", "a/z.txt", "a.txt", "B.jsonl", ".hidden.txt", ".git/c.txt"]
VISIBLE = ["B.jsonl", "a.txt", "a/z.txt", "b.txt"]


@pytest.fixture
def corpus(tmp_path, write):
    for name in FILES:
        write(f"corpus [1]/{name}", name)
    return tmp_path / "corpus [1]"


def found(corpus, *entries):
    sources = files_of([str(corpus / entry) for entry in entries])
    return [str(Path(source.uri).relative_to(corpus)) for source in sources]


def test_a_folder_is_its_visible_files_by_path_uploaded_or_not(corpus, upload, storage):
    folder = upload({name: name.encode() for name in FILES})
    uploaded = files_of(f"upload://{folder}/", storage)
    assert found(corpus, ".") == VISIBLE
    assert [source.name for source in uploaded] == VISIBLE
    assert [Path(source.uri).read_text() for source in uploaded] == VISIBLE


def test_a_list_keeps_its_order_and_globs_are_sorted(corpus):
    assert found(corpus, "b.txt", "**/*.txt") == ["b.txt", "a.txt", "a/z.txt", "b.txt"]
    assert found(corpus, "a*", ".hidden.txt") == ["a.txt", "a/z.txt", ".hidden.txt"]


@pytest.mark.parametrize(("entry", "link"), [(".", "out"), ("*/*.txt", "out/secret.txt")])
def test_a_link_that_leads_out_is_refused_by_name(corpus, write, tmp_path, entry, link):
    write("private/secret.txt", "secret")
    (corpus / "out").symlink_to(tmp_path / "private")
    with pytest.raises(InputError, match=f"/{link} leads out of"):
        found(corpus, entry)


def test_links_inside_a_folder_are_read_and_loops_end(corpus):
    (corpus / "a/loop").symlink_to(corpus)
    (corpus / "inside.txt").symlink_to("a.txt")
    assert found(corpus, ".") == [*VISIBLE, "inside.txt"]
    assert found(corpus, "a*") == ["a.txt", "a/z.txt"]
    assert found(corpus, "**/z.txt") == ["a/z.txt"]


@pytest.mark.parametrize(
    ("target", "entry", "expected"),
    [
        (".git", ".", [*VISIBLE[:1], "Link/c.txt", *VISIBLE[1:]]),
        (".git", "**/*", [*VISIBLE[:1], "Link/c.txt", *VISIBLE[1:]]),
        ("a", "L*", ["Link/z.txt"]),
        ("a", ".", VISIBLE),
        ("a", "**/z.txt", ["a/z.txt"]),
    ],
)
def test_a_linked_subfolder_is_read_unless_it_is_read_anyway(corpus, target, entry, expected):
    (corpus / "Link").symlink_to(target)
    assert found(corpus, entry) == expected


@pytest.mark.parametrize(
    ("target", "entry", "cause"),
    [
        (".git", "**/*.txt", r"a folder, which \*\* does not enter"),
        ("../private", "**/*.txt", r"a folder, which \*\* does not enter"),
        ("absent", ".", "nothing"),
        ("Link", ".", "nothing"),
    ],
)
def test_a_link_that_would_be_passed_over_is_refused_by_name(corpus, write, target, entry, cause):
    write("private/secret.txt", "secret")
    (corpus / "Link").symlink_to(target)
    with pytest.raises(InputError, match=f"/Link is a link to {cause}"):
        found(corpus, entry)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("/absent/a.txt", "found no file at /absent/a.txt"),
        ("/absent/*.txt", "found no file at"),
        ("memory://a.txt", "is not a path, an upload, or an s3:// or hf:// URI"),
        ("upload://../a.txt", "is neither upload://SHA256/name"),
        (f"upload://{'0' * 64}/a.txt", "a.txt is not among the uploads"),
    ],
)
def test_a_source_that_is_not_there_is_named(storage, source, cause):
    with pytest.raises(InputError, match=f"^data.train: .*{cause}"):
        files_of(source, storage)


def test_what_tools_leave_beside_rows_is_not_data(write, tmp_path):
    for name in ["README.md", "LICENSE", "_SUCCESS", "dataset_info.json", "__MACOSX/a.jsonl"]:
        write(f"rows/{name}", "")
    rows, texts = write("rows/a.jsonl", ""), [write(f"docs/{n}", "") for n in ("README.md", "a.md")]
    assert [source.name for source in files_of(str(tmp_path / "rows"))] == [rows]
    assert [source.name for source in files_of(str(tmp_path / "docs"))] == texts


def test_a_folder_of_splits_is_refused_unless_its_test_split_is_held_out(load, write, tmp_path):
    train, folder = write("test/set/train-0.jsonl", [{"text": "a"}]), str(tmp_path / "test/set")
    assert load(folder)[0]["warnings"] == []
    test = write("test/set/test-0.jsonl", [{"text": "b"}])
    for source in folder, [train, f"{folder}/*.jsonl"]:
        with pytest.raises(InputError, match=r"test-0\.jsonl is held-out data by its name"):
            load(source)
    assert load(folder, eval=test)[0]["documents"] == 1
    assert load([train, test])[0]["documents"] == 2
    write("test/set/extra.jsonl", [{"text": "c"}])
    with pytest.raises(InputError, match=r"test-0\.jsonl is held-out data by its name"):
        load(folder)


def test_such_names_among_other_files_are_warned_of(load, write, tmp_path):
    for name in "train", "test", "bus":
        write(f"words/{name}.md", name)
    [warning] = load(str(tmp_path / "words"))[0]["warnings"]
    assert "test.md looks like held-out data" in warning


def test_a_file_on_the_hub_is_read_by_name_or_by_glob(tokens):
    repository = "hf://HuggingFaceTB/SmolLM2-135M"
    row = {"format": "json", "columns": {"text": "model_type"}}
    assert tokens({"path": f"{repository}/config.json"} | row) == [*b"llama", 256]
    assert tokens({"path": f"{repository}/conf*.json"} | row) == [*b"llama", 256]
    with pytest.raises(InputError, match=r"found no file at hf://.*absent\.json"):
        tokens(f"{repository}/absent.json")


def test_a_file_to_evaluate_on_is_not_trained_on(load, marked, write, upload, tmp_path):
    files = {"a.jsonl": b'{"text": "seen"}', "dev.jsonl": b'{"text": "unseen"}'}
    paths = [write(f"rows/{name}", content) for name, content in files.items()]
    (tmp_path / "link").symlink_to(tmp_path / "rows")
    for train, held in [
        (str(tmp_path / "rows"), str(tmp_path / "link/dev.jsonl")),
        (paths[::-1], paths[1]),
        (f"upload://{upload(files)}/", f"upload://{upload(files['dev.jsonl'])}/dev.jsonl"),
    ]:
        assert marked(train, eval=held) == ["s[een$]"]
        [warning] = load(train, eval=held)[0]["warnings"]
        assert "dev.jsonl is in data.eval, so it is not trained on" in warning
    assert marked(paths, eval=paths) == ["s[een$]", "u[nseen$]"]
    with pytest.raises(InputError, match=r"data\.eval: .*a\.jsonl is in data\.train too"):
        load(paths[0], eval=paths)


def test_an_uploaded_folder_is_reported_by_its_files(load, upload):
    dataset, _ = load(f"upload://{upload({'a.txt': b'one', 'b.txt': b'two'})}/")
    assert dataset.sources[0].name == "a.txt and 1 more"
