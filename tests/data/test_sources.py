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


@pytest.mark.parametrize(("entry", "link"), [(".", "out"), ("*/*.txt", "out/secret.txt")])
def test_a_link_that_leads_out_is_refused_by_name(corpus, write, tmp_path, entry, link):
    write("private/secret.txt", "secret")
    (corpus / "out").symlink_to(tmp_path / "private")
    with pytest.raises(InputError, match=f"/{link} leads out of"):
        found(corpus, entry)


def test_links_inside_a_folder_are_read_and_loops_end(corpus):
    (corpus / "a/loop").symlink_to(corpus)
    (corpus / "self.txt").symlink_to("self.txt")
    (corpus / "inside.txt").symlink_to("a.txt")
    assert found(corpus, ".") == [*VISIBLE, "inside.txt"]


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
