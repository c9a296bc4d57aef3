"""The schema for editors agrees with the parser, whichever YAML the editor reads."""

import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jsonschema import Draft7Validator

from docs.spec_reference import SCHEMA
from skerry import JobSpec, SpecError
from skerry.cli import main
from skerry.spec.job import SECTIONS
from skerry.spec.schema import job_schema
from skerry.spec.sources import SourceSpec
from skerry.spec.syntax import parse

ROOT = Path(__file__).parents[2]
VALIDATOR = Draft7Validator(job_schema())
BASE = {"model.name": "gpt2", "data.train": "a.txt", "train.steps": "1"}
FIELDS = [
    *JobSpec.model_fields,
    *(f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields),
    *(f"data.{name}.{key}" for name in ("train", "eval") for key in SourceSpec.model_fields),
    "data.columns.text",
    "data.train.columns.prompt",
]
WORDS = [
    *("0", "1", "2", "+2", "-1", "010", "09", "10_000", "2.", "2.0", "0.5", ".5", "1.10"),
    *("1e-4", "1E3", "1.5e3", "1.0e-4", "20e-1", ".2e1", "1_0.0_1", "null", "~", "Null", "nUll"),
    *("true", "yes", "On", "OFF", "tRuE", "no", "auto", "bytes", "chatml", "bf16", "1f1b", "none"),
    *("", "a.txt", "jsonl", "cp1251", "1251", "'2'", "' 0.5 '", "'2.00'", "'no'", "'{{ a }}'"),
    *("[0.9, 95e-2]", "[no, 0.9]", "[1, '2', 1e3]", "[true]", "[]", "{}", "{model_type: llama}"),
    *("[a, 2024, {path: 1, weight: 1e-1, columns: {text: no}}]", "{path: a, format: csv}"),
]


class Yaml12(yaml.SafeLoader):
    """YAML 1.2's core schema, which yaml-language-server follows. PyYAML itself follows 1.1."""

    yaml_implicit_resolvers = {}


for kind, pattern in {
    "null": "|~|null|Null|NULL",
    "bool": "true|True|TRUE|false|False|FALSE",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?",  # to JSON Schema, 2.0 is 2
}.items():
    Yaml12.add_implicit_resolver(f"tag:yaml.org,2002:{kind}", re.compile(f"({pattern})$"), None)


def complaints(text):
    seen = [yaml.load(text, loader) for loader in (yaml.SafeLoader, Yaml12)]
    return [[error.json_path for error in VALIDATOR.iter_errors(each)] for each in seen]


def is_accepted(text):
    try:
        return bool(JobSpec.parse(parse(text, "job.yaml")[0]))
    except SpecError:
        return False


def spec_text(changes):
    """A sound spec as YAML, with these words at these dotted paths."""
    tree = {}
    for field, word in (BASE | changes).items():
        *parents, key = field.split(".")
        holder = tree
        for parent in parents:
            if not isinstance(holder.get(parent), dict):
                is_source = holder is tree.get("data") and parent != "columns"
                holder[parent] = {"path": "a.txt"} if is_source else {}
            holder = holder[parent]
        holder[key] = word

    def lines(tree, indent=""):
        for key, value in tree.items():
            is_map = isinstance(value, dict)
            yield f"{indent}{key}: {'' if is_map else value}\n"
            yield from lines(value, f"{indent}  ") if is_map else ()

    return "".join(lines(tree))


def fields_of(schema):
    for form in [schema] if "type" in schema else schema.get("anyOf", ()):
        for name, field in form.get("properties", {}).items():
            yield name, field, name in form.get("required", ())
            yield from fields_of(field)


def test_the_committed_schema_is_what_the_command_prints(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["schema"])
    assert capsys.readouterr().out == SCHEMA.read_text(), "run python docs/spec_reference.py"
    Draft7Validator.check_schema(json.loads(SCHEMA.read_text()))


def test_every_field_has_a_description_and_unless_required_a_default():
    parts = [job_schema(), *job_schema()["definitions"].values()]
    fields = [field for part in parts for field in fields_of(part) if field[0] != "$schema"]
    assert {name for name, _, _ in fields} >= {field.rpartition(".")[2] for field in FIELDS}
    for name, field, is_required in fields:
        assert field["description"] and ("default" in field) != is_required, name


def test_the_examples_and_the_manuals_specs_pass():
    texts = [path.read_text() for path in ROOT.glob("examples/**/*.yaml")]
    assert len(texts) >= 3 and all(map(is_accepted, texts))
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        texts += filter(is_accepted, re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
    for text in texts:
        assert complaints(text) == [[], []], text


def test_a_spec_with_its_defaults_filled_in_passes_and_may_name_its_schema(tmp_path):
    spec = JobSpec.from_file(ROOT / "examples/tiny.yaml")
    text = json.dumps({"$schema": "job.schema.json"} | spec.model_dump(mode="json"))
    (tmp_path / "job.json").write_text(text)
    assert VALIDATOR.is_valid(json.loads(text))
    assert JobSpec.from_file(tmp_path / "job.json") == spec


NUMBERS = st.from_regex(
    r"[-+]?[0-9]{0,2}(_[0-9])?(\.[0-9]{0,2})?([eE][-+]?[0-9])?",
    fullmatch=True,
    alphabet="0123456789-+_.eE",  # or hypothesis spends seconds on listing Unicode
)
ANY_WORD = st.sampled_from(WORDS) | NUMBERS | NUMBERS.map(repr)


@settings(max_examples=80, derandomize=True, deadline=None, phases=[Phase.generate])
@given(st.lists(st.tuples(st.sampled_from(FIELDS), ANY_WORD), min_size=8, max_size=16))
def test_what_the_parser_accepts_the_schema_accepts(proposals):
    changes = {}
    for field, word in proposals:
        if is_accepted(spec_text(changes | {field: word})):
            changes[field] = word
    assert complaints(spec_text(changes)) == [[], []]


@pytest.mark.exhaustive
@pytest.mark.parametrize("field", FIELDS)
def test_every_field_agrees_on_every_word(field):
    rest = {"train.epochs": {"train.steps": ""}, "train.eval_every": {"data.eval": "0.1"}}
    for word in WORDS:
        text = spec_text({field: word, **rest.get(field, {})})
        assert not is_accepted(text) or complaints(text) == [[], []], word


@pytest.mark.parametrize(
    "changes",
    [
        {"parallel": "auto", "optimizer.lr": "1e-4", "model.tokenizer": "bytes"},
        {"name": "1.10", "data.shuffle": "no", "optimizer": "", "train.steps": "1e3"},
        {"data.train": "[a.txt, {path: 2024, weight: 1e-1, columns: {text: 1}}]"},
    ],
)
def test_words_that_editors_read_otherwise_pass(changes):
    assert is_accepted(spec_text(changes)) and complaints(spec_text(changes)) == [[], []]


@pytest.mark.parametrize(
    ("field", "word"),
    [
        ("optimiser", "{}"),
        ("distopt.overlap_param_synk", "true"),
        ("data.train", "[{path: a, wieght: 1}]"),
        ("data.train", "[]"),
        ("data.columns.question", "q"),
        ("data.shuffle", "1"),
        ("model.name", ""),
        ("train.steps", ""),
        ("train.steps", "0"),
        ("train.steps", "1.5"),
        ("train.epochs", "2"),
        ("train.profile", "[true]"),
        ("optimizer.lr", "fast"),
        ("optimizer.betas", "[0.9]"),
        ("optimizer.betas", "[false, 0.9]"),
        ("optimizer.schedule", "step"),
        ("parallel", "2"),
    ],
)
def test_a_slip_is_refused_by_both(field, word):
    text = spec_text({field: word})
    assert not is_accepted(text) and all(complaints(text))
