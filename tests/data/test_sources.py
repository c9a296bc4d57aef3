import pytest

from skerry_worker.data.sources import find_sources
from skerry_worker.errors import InputError

FILES = ["b.txt", "a/z.txt", "a.txt", "B.jsonl", ".hidden.txt", ".git/c.txt"]
VISIBLE = ["B.jsonl", "a.txt", "a/z.txt", "b.txt"]


@pytest.fixture
def corpus(tmp_path, write):
    for name in FILES:
        write(f"corpus [1]/{name}", name)
    return tmp_path / "corpus [1]"


def found(corpus, *entries):
    sources = find_sources([str(corpus / entry) for entry in entries], "", "data.train")
    return [str(source.path.relative_to(corpus)) for source in sources]


def test_a_folder_is_its_visible_files_by_path_uploaded_or_not(corpus, upload, storage):
    folder = upload({name: name.encode() for name in FILES})
    uploaded = find_sources(f"upload://{folder}/", storage, "data.train")
    assert found(corpus, ".") == VISIBLE
    assert [source.name for source in uploaded] == VISIBLE
    assert [source.path.read_text() for source in uploaded] == VISIBLE


def test_a_list_keeps_its_order_and_globs_are_sorted(corpus):
    assert found(corpus, "b.txt", "**/*.txt") == ["b.txt", "a.txt", "a/z.txt", "b.txt"]
    assert found(corpus, "a*", ".hidden.txt") == ["a.txt", "a/z.txt", ".hidden.txt"]


def test_links_that_lead_out_or_loop_are_not_followed(corpus, write, tmp_path):
    (corpus / "out.txt").symlink_to(write("private/secret.txt", "secret"))
    (corpus / "out").symlink_to(tmp_path / "private")
    (corpus / "a/loop").symlink_to(corpus)
    (corpus / "self.txt").symlink_to("self.txt")
    (corpus / "inside.txt").symlink_to("a.txt")
    assert found(corpus, ".") == [*VISIBLE, "inside.txt"]
    assert found(corpus, "*/*.txt") == ["a/z.txt"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("/absent/a.txt", "found no file at /absent/a.txt"),
        ("/absent/*.txt", "found no file at"),
        ("s3://bucket/a.txt", "is not a file, a folder, a glob or an upload"),
        ("upload://../a.txt", "is neither upload://SHA256/name"),
        (f"upload://{'0' * 64}/a.txt", "a.txt is not among the uploads"),
    ],
)
def test_a_source_that_is_not_there_is_named(storage, source, cause):
    with pytest.raises(InputError, match=f"^data.train: .*{cause}"):
        find_sources(source, storage, "data.train")
