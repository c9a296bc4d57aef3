"""A worker reads a spec's paths only inside the data roots, wherever a link is turned and when."""

import os
import tempfile

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from skerry.messages.tasks import Bounds
from skerry_worker.corpus import prepare
from skerry_worker.corpus.files import roots
from skerry_worker.errors import InputError

OUTSIDE = "leads outside the server's --data-root"


@pytest.fixture(autouse=True)
def root(tmp_path, write, monkeypatch):
    write("root/plain.txt", "plain")
    write("root/token", "secret")
    write("outside/plain.txt", "secret")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    roots.confine(Bounds(roots=[str(tmp_path / "root")], private=[str(tmp_path / "root/token")]))
    yield tmp_path / "root"
    roots.confine(None)


def turn(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)


@pytest.mark.parametrize(
    ("target", "cause"), [("../outside/plain.txt", OUTSIDE), ("token", "the server's own files")]
)
def test_a_link_that_is_turned_only_while_it_is_read_is_seen(
    tokens, root, monkeypatch, target, cause
):
    def tokenize(*arguments, real=prepare.tokenize):
        turn(link, target)
        try:
            real(*arguments)
        finally:
            turn(link, "plain.txt")

    turn(link := root / "a.txt", "plain.txt")
    with monkeypatch.context() as patch, pytest.raises(InputError, match=cause):
        patch.setattr(prepare, "tokenize", tokenize)
        tokens(str(link))
    assert tokens(str(link)) == [*b"plain\n", 256]


def test_a_refusal_names_no_file_of_a_folder_outside(tokens, root):
    turn(root / "texts", "../outside")
    with pytest.raises(InputError, match=f"^data.train: {root}/texts {OUTSIDE}"):
        tokens(str(root / "texts"))


def test_an_upload_needs_no_root(tokens, upload):
    assert tokens(f"upload://{upload(b'sent')}/a.txt") == [*b"sent\n", 256]


def test_a_models_files_stay_those_that_were_checked(root, write):
    write("root/model/templates/a.jinja", "template")
    write("root/model/code.py", "")
    save_file({"weight": torch.ones(2)}, root / "blob")
    turn(link := root / "model/model.safetensors", "../blob")
    folder = roots.checked_folder(root / "model", ["*.safetensors", "*/*.jinja"], "model.name")
    turn(link, "../../outside/plain.txt")
    assert sorted(path.name for path in folder.iterdir()) == ["model.safetensors", "templates"]
    assert (folder / "templates/a.jinja").read_text() == "template"
    with safe_open(folder / "model.safetensors", "pt") as file:
        assert file.get_tensor("weight").tolist() == [1, 1]

    turn(root / "model/config.json", "../../outside/plain.txt")
    with pytest.raises(InputError, match=f"^model.name: .*{OUTSIDE}"):
        roots.checked_folder(root / "model", ["config.json"], "model.name")


def test_a_task_clears_away_the_folders_of_tasks_that_have_ended(root, tmp_path):
    (ended := tmp_path / f"{roots.STAND_INS}ended").mkdir()
    running = roots.checked_folder(root, [], "model.name")
    for folder in ended, running:
        os.utime(folder, (0, 0))
    (root / "other").mkdir()
    roots.checked_folder(root / "other", [], "model.name")
    assert running.exists() and not ended.exists()
