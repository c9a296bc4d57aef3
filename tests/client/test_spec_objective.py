"""The spec's `objective`: a name, or a map with options."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from skerry import JobSpec, SpecError
from skerry.cluster import ClusterInfo
from skerry.sdk.local import given_fields
from skerry.spec.variants import copied, runs
from skerry_service.admission import Admission
from tests.planning.cases import SMALL, cluster

LEAST = {"model": {"name": "a/b"}, "data": {"train": "a.jsonl"}, "train": {"steps": 1}}


@pytest.mark.parametrize(
    ("given", "recorded"),
    [
        ({}, "next_token"),
        ({"objective": {"name": "next_token"}}, "next_token"),
        ({"objective": "dpo"}, {"name": "dpo", "beta": 0.1}),
        ({"objective": {"name": "dpo", "beta": "5e-2"}}, {"name": "dpo", "beta": 0.05}),
        ({"objective": {"name": "theirs", "cuts": [1]}}, {"name": "theirs", "cuts": [1]}),
    ],
)
def test_a_job_records_its_objective_with_the_defaults(given, recorded):
    spec = JobSpec.parse(LEAST | given)
    assert spec.model_dump(mode="json")["objective"] == recorded
    assert JobSpec.model_validate_json(spec.model_dump_json()) == spec


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ({"name": "dpo", "beta": 0}, "objective.beta: expected a number above 0"),
        ({"name": "dpo", "beta": True}, "objective.beta: expected a number above 0"),
        ({"name": "dpo", "bta": 1}, "objective.bta: unknown key. The keys here are name, beta."),
        ({"name": "next_token", "beta": 1}, "objective.beta: unknown key."),
        ({"beta": 1}, "objective.name: this field is required."),
        ("os:system", "objective: expected next_token, dpo, a plugin's name, or a map"),
    ],
)
def test_a_fault_names_its_field(objective, message):
    with pytest.raises(SpecError, match=message):
        JobSpec.parse(LEAST | {"objective": objective})


def test_an_option_can_be_set_or_swept_where_the_spec_has_only_the_name(tmp_path):
    (file := tmp_path / "job.json").write_text(JobSpec.parse(LEAST).model_dump_json())
    spec = JobSpec.from_file(file, ["objective=dpo", "objective.beta=0.5"])
    assert (spec.objective.name, spec.objective.options) == ("dpo", {"beta": 0.5})
    swept = runs(LEAST | {"objective": "dpo"}, {"objective.beta": [1, 2]})
    assert [run.document["objective"] for run in swept] == [
        {"name": "dpo", "beta": beta} for beta in (1, 2)
    ]


@pytest.mark.parametrize(
    ("sections", "lr"),
    [
        ({}, 1e-4),
        ({"lora": {}}, 1e-4),
        ({"objective": "dpo"}, 1e-6),
        ({"objective": "dpo", "lora": {}, "optimizer": {"warmup_steps": 3}}, 1e-5),
        ({"objective": "dpo", "optimizer": {"lr": 1e-4}}, 1e-4),
    ],
)
def test_the_default_learning_rate_suits_the_objective(sections, lr):
    spec = JobSpec.parse(LEAST | sections)
    assert spec.optimizer.warmup_steps == sections.get("optimizer", {}).get("warmup_steps", 0)
    sent, stored = given_fields(spec), spec.model_dump(mode="json")
    assert ("lr" in sent.get("optimizer", {})) == ("lr" in sections.get("optimizer", {}))
    for each in spec, JobSpec.parse(sent), JobSpec.parse(stored):
        assert each.optimizer.lr == lr


@pytest.mark.parametrize(
    ("old", "changes", "lr"),
    [
        ({}, {"objective": "dpo"}, 1e-6),
        ({}, {"objective.name": "dpo", "optimizer.lr": 0.5}, 0.5),
        ({"objective": "dpo"}, {"objective.name": "next_token"}, 1e-4),
        ({"objective": "dpo"}, {"objective.beta": 0.5}, 1e-6),
        ({"objective": "dpo", "lora": {}}, {"lora": None}, 1e-6),
        ({"objective": "dpo", "optimizer": {"lr": 1e-4}}, {"lora": {}}, 1e-4),
        ({"objective": "simpo", "optimizer": {"lr": 1e-4}}, {"objective": "dpo"}, 1e-4),
    ],
)
def test_a_copys_default_learning_rate_follows_its_changes_and_any_other_stays(old, changes, lr):
    source = JobSpec.parse(LEAST | old).model_dump(mode="json")
    assert JobSpec.parse(copied(source, changes, is_own=True)).optimizer.lr == lr


def test_each_run_of_a_swept_copy_gets_its_own_default_learning_rate():
    copy = copied(JobSpec.parse(LEAST).model_dump(mode="json"), {}, is_own=True)
    swept = runs(copy, {"objective": ["next_token", "dpo"]})
    assert [JobSpec.parse(run.document).optimizer.lr for run in swept] == [1e-4, 1e-6]


@pytest.mark.parametrize(
    ("pairs", "given", "lr"), [(True, {}, 1e-6), (True, {"lr": 1e-4}, 1e-4), (False, {}, 1e-4)]
)
def test_a_plugin_on_pairs_gets_that_default_at_admission(pairs, given, lr):
    ray = SimpleNamespace(
        pin=lambda spec: spec,
        probe=lambda spec: replace(SMALL, pairs=pairs),
        info=lambda: ClusterInfo(blocks=[], nodes=cluster([1])),
    )
    sources = SimpleNamespace(check=lambda document: ([], set()))
    # As for a model from another job, whose spec is written out and read again.
    admission = Admission(ray, sources, resolve=lambda spec: JobSpec.parse(spec.model_dump()))
    spec = JobSpec.parse(LEAST | {"objective": "simpo", "optimizer": given})
    assert admission.admit(spec)[0].optimizer.lr == lr
    assert spec.optimizer.lr == 1e-4  # a retry under its idempotency key must find it unchanged
