"""Copies of a job's spec, and the runs of a sweep, before any server sees them."""

from itertools import count
from types import SimpleNamespace

import pytest

from skerry import JobSpec, SpecError
from skerry.spec.changes import apply_changes
from skerry.spec.files import read_changes, read_sweep
from skerry.spec.variants import copied, for_each_run, in_sweep, runs
from skerry_service.admission import Admission

BASE = {"model": {"name": "a/b"}, "data": {"train": "/a.txt"}, "train": {"epochs": 2}}


def specs(document, *options):
    labels, documents = zip(*runs(document, read_sweep(options)), strict=True)
    return dict(zip(labels, for_each_run(labels, documents, JobSpec.parse), strict=True))


def test_values_are_read_as_in_a_file_and_make_a_grid():
    made = specs(
        BASE | {"parallel": "auto"},
        "optimizer.betas=[0.9, 0.95],[0.8,0.9]",
        "train.steps=010, 20",
        "parallel.tensor=2",
        "data.train=s3://b/*.txt",
    )
    label, last = made.popitem()
    assert len(made) == 3 and label == "betas=[0.8,0.9] steps=20 tensor=2 train=s3://b/*.txt"
    assert (last.train.epochs, last.parallel.data, last.parallel.tensor) == (None, "auto", 2)
    assert [spec.train.steps for spec in made.values()] == [10, 20, 10]
    assert [spec.name for spec in specs(BASE, "name=no,'a,b'").values()] == ["no", "a,b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["optimizer.lr"], "^--sweep optimizer.lr: write key.path=a,b,c"),
        (["optimizer.lr=1,,2"], "^--sweep optimizer.lr:1: not valid"),
        (["optimizer.lr=1", "optimizer.lr=2"], "this key is given twice"),
        (["optimizer.lr=0.001,1e-3"], "^optimizer.lr: 0.001 is given twice"),
        (["tags='a,b'"], r"^tags: expected a list such as \[a, b\].* without a comma"),
        (["optimizer..lr=1"], "expected a field's name"),
        (["optimizer.rl=1,2"], "^optimizer.rl: unknown key. [^\n(]*$"),
        (["optimizer.lr=1,-1", "lora.r=1,2"], r"^optimizer.lr: .*\(In the run lr=-1 r=1.\)$"),
        ([f"train.seed={str(list(range(101)))[1:-1]}"], "101 runs are over the limit of 100"),
    ],
)
def test_a_bad_sweep_is_told_once_by_its_field(options, message):
    with pytest.raises(SpecError, match=message):
        specs(BASE, *options)


def test_a_copy_keeps_nothing_that_held_only_for_the_old_job():
    mine = {"visibility": "shared", "report_to": ["mlflow"], "resources": {"priority": 5}}
    old = JobSpec.parse(BASE | mine | {"name": "my run", "tags": ["x"]})
    old.model.revision = "c0ffee"
    spec = in_sweep(old, "lr=1 r=2", "sweep-0123abcd").model_dump(mode="json")
    assert (spec["name"], spec["tags"]) == ("my run lr=1 r=2", ["x", "sweep-0123abcd"])
    same = JobSpec.parse(copied(spec, {"model.name": "a/b"}, is_own=True))
    assert same.model_dump() == old.model_dump()
    theirs = JobSpec.parse(copied(spec, {"model.name": "c/d", "train.steps": 3}, is_own=False))
    assert (theirs.visibility, theirs.report_to, theirs.resources.priority) == ("private", [], 0)
    assert (theirs.model.revision, theirs.train.steps, theirs.train.epochs) == (None, 3, None)


def test_changes_take_dotted_keys_beside_maps():
    changed, _ = apply_changes(BASE, {"optimizer.lr": 0.5, "optimizer": {"eps": 0.25}})
    assert (changed.optimizer.lr, changed.optimizer.eps) == (0.5, 0.25)
    with pytest.raises(SpecError, match=r"^optimizer\.lr: this key is given twice"):
        apply_changes(BASE, {"optimizer.lr": 0.5, "optimizer": {"lr": 0.25}})


def test_runs_on_uploads_have_short_names_that_differ():
    one, two = (f"upload://{digit * 64}/" for digit in "12")
    sources = [one + "a.txt", two + "a.txt", one, two, [one + "a.txt", two]]
    assert [run.label for run in runs(BASE, {"data.train": sources})] == [
        *("train=a.txt#1", "train=a.txt#2", "train=folder#3", "train=folder#4"),
        'train=["a.txt","folder"]',
    ]


def test_a_dotted_key_in_a_file_of_changes_is_as_any_other(tmp_path):
    (part := tmp_path / "part.yaml").write_text("data.train: a.txt\noptimizer.lr: 1")
    assert read_changes(["optimizer.lr=2"], part) == {
        "data": {"train": str(tmp_path.resolve() / "a.txt")},
        "optimizer": {"lr": 2},
    }


def test_runs_of_one_hub_model_get_one_commit_although_the_hub_moves():
    commits = count()

    def pin(spec):
        model = spec.model.model_copy(update={"revision": f"c{next(commits)}"})
        return spec.model_copy(update={"model": model})

    made = specs(BASE, "model.name=a/b,c/d", "lora=null,{r: 4},{r: 8}").values()
    pinned = list(map(Admission(SimpleNamespace(pin=pin), None)._pinned, made))
    assert [spec.model.revision for spec in pinned] == ["c0"] * 3 + ["c1"] * 3
    assert [spec.lora and spec.lora.r for spec in pinned] == [None, 4, 8] * 2
