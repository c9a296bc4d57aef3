import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry import JobSpec, SpecError
from skerry.spec.syntax import parse

BASE = "model: {name: org/model}\ndata: {train: corpus.txt}\ntrain: {steps: 10}\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads `specs/job.yaml` from the folder above it."""
    monkeypatch.chdir(tmp_path)
    Path("specs").mkdir()

    def read(content, *overrides):
        Path("specs/job.yaml").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return JobSpec.from_file("specs/job.yaml", overrides)

    return read


@pytest.fixture
def refusal(read):
    def refusal(content, *overrides):
        with pytest.raises(SpecError) as caught:
            read(content, *overrides)
        return str(caught.value)

    return refusal


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_change_nothing(read, encoding, newline):
    text = "name: Färöer\n" + BASE
    assert read(text.replace("\n", newline).encode(encoding)) == read(text)


@pytest.mark.parametrize("layout", [{"indent": "\t"}, {"separators": (",", ":")}])
def test_json_reads_as_yaml_does(read, layout):
    data = yaml.safe_load(BASE) | {"name": "🚀", "optimizer": {"eps": 1e-9}}
    assert read(json.dumps(data, **layout)) == read(BASE + "name: 🚀\noptimizer:\n  eps:\t1e-9\t\n")


def test_an_exponent_without_a_point_is_a_number_everywhere(read):
    text = BASE.replace("org/model", "m, config: {rms_norm_eps: 1e-6, rope: {theta: 1E4}}")
    spec = read(text + "optimizer: {lr: 1e-4}", "model.config.dropout=5e-2")
    assert spec.optimizer.lr == 1e-4
    assert spec.model.config == {"rms_norm_eps": 1e-6, "rope": {"theta": 1e4}, "dropout": 0.05}


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("010", 10),
        ("10_000", 10_000),
        ("1:30", "1:30"),
        ("2026-01-02", "2026-01-02"),
        ("'1e-4'", "1e-4"),
        ("!!str 5", "5"),
        ("False", False),
        ("off", False),
        ("~", None),
        ("{0: a, on: b}", {"0": "a", "on": "b"}),
    ],
)
def test_a_word_means_what_it_looks_like(word, value):
    data, _ = parse(f"key: {word}", "job.yaml")
    assert (data["key"], type(data["key"])) == (value, type(value))


@pytest.mark.parametrize("name", ["no", "1.10", "007", "1e3", "2026-01-02"])
def test_a_name_stays_text(read, name):
    assert read(f"name: {name}\n{BASE}").name == read(BASE, f"name={name}").name == name


def test_a_key_given_twice_is_refused_along_with_the_other_faults(refusal):
    assert refusal(BASE + "optimizer:\n  lr: 1\n  eps: 0\n  lr: 2\n").splitlines() == [
        "specs/job.yaml:7: optimizer.lr is given twice, first on line 5. Keep one.",
        "optimizer.eps: expected a number above 0, got 0.",
    ]


def test_a_key_given_twice_in_json_is_refused(refusal):
    assert "job.yaml:3: name is given twice" in refusal('{\n\t"name": "a",\n\t"name": "b"\n}')


def test_a_comment_in_json_is_named(refusal):
    assert "job.yaml:2: JSON has no comments" in refusal('{\n  // why\n  "name": "a"\n}')
    assert "job.yaml:1: JSON has no comments" in refusal('// why\n{\n  "name": "a"\n}')


def test_a_fraction_in_quotes_is_no_file_name(read):
    assert read(BASE.replace("corpus.txt", "corpus.txt, eval: '0.1'")).data.eval == 0.1


def test_a_merged_key_may_be_overridden():
    data, faults = parse("a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}", "job.yaml")
    assert (data["b"], faults) == ({"x": 1, "y": 3}, [])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"name: a: b", "not valid YAML"),
        (b"name: *nowhere", "undefined alias"),
        (b"\tname: a", "indented with a tab"),
        (b"name:\xc2\xa0a", "no-break space"),
        (b"```", "Markdown fence"),
        (b"name: \x07", "control character"),
        (b"name: caf\xe9 au lait", "Save the file as UTF-8"),
        (b'name: "\\ud83d"', "half of a"),
        (b"name: !!python/name:os.getcwd", "no use for the tag"),
        (b"[a, b]: c", "a key must be a name"),
        (b"--- {name: a}", "a second document"),
        (b"name: &loop [*loop]", "nested more than 32"),
    ],
)
def test_a_broken_line_is_named(refusal, line, cause):
    message = refusal(BASE.encode() + line)
    assert message.startswith("specs/job.yaml:4: ")
    assert cause in message


def aliases(first, levels):
    lines = (f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(levels))
    return f"a0: &a0 {first}\n" + "".join(lines)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# nothing yet\n", "is empty"),
        ("- a\n- b\n", "holds no map"),
        ("#" * 2**21, "at most 1 MiB"),
        ("a: " + "[" * 5000, "nested more than 32"),
        ("- " * 5000, "nested more than 32"),
        (aliases("x", 9), "aliases written out"),
        (aliases("x" * 20_000, 2), "aliases written out"),
    ],
    ids=["empty", "list", "large", "deep", "deep block", "many aliases", "long aliases"],
)
def test_a_file_that_is_no_spec_is_refused(refusal, content, cause):
    assert cause in refusal(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SpecError, match=r"nowhere\.yaml: cannot read the spec: No such file"):
        JobSpec.from_file(tmp_path / "nowhere.yaml")


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"[]{}:,-?&*!|>'\"#%\\\t\n .1eUa", ": ", "<<", "\n  "])))
def test_any_text_gives_plain_data_or_a_spec_error(pieces):
    try:
        data, _ = parse("".join(pieces), "job.yaml")
    except SpecError as error:
        assert str(error).startswith("job.yaml")
    else:
        assert json.loads(json.dumps(data)) == data


def test_overrides_replace_add_and_clear_fields(read):
    spec = read(
        BASE, "train.steps=null", "train.epochs=2", "optimizer.betas=[0.8, 0.9]", "name=a=b: #c"
    )
    assert (spec.train.steps, spec.train.epochs) == (None, 2)
    assert (spec.optimizer.betas, spec.name) == ((0.8, 0.9), "a=b: #c")


def test_an_override_pins_one_degree_of_parallel_auto(read):
    spec = read(BASE + "parallel: auto", "parallel.tensor=2")
    assert dict(spec.parallel) == {
        "data": "auto",
        "tensor": 2,
        "pipeline": "auto",
        "sequence": "auto",
        "expert": "auto",
    }


def test_each_bad_override_is_named(refusal):
    lines = refusal(BASE, "train.steps", "train.steps.x=1", "name=[a", "train.sead=1").splitlines()
    fields = [line.split(": ")[0] for line in lines]
    assert fields == ["--set train.steps", "train.steps.x", "--set name:1", "train.sead"]


def test_paths_start_from_the_file_and_those_of_overrides_from_the_working_folder(read, tmp_path):
    text = BASE.replace("corpus.txt", "[a.txt, ../b/*.txt, /c.txt, 'upload://1/d.txt']")
    data = read(text, "data.eval=held.txt").data
    here = tmp_path.resolve()
    assert data.train == [f"{here}/specs/a.txt", f"{here}/b/*.txt", "/c.txt", "upload://1/d.txt"]
    assert data.eval == f"{here}/held.txt"


def test_a_model_is_a_path_only_if_it_is_a_folder_or_written_as_one(read, tmp_path):
    here = tmp_path.resolve()
    Path("specs/bytes").mkdir()
    assert read(BASE).model.name == "org/model"
    assert read(BASE.replace("org/", "./")).model.name == f"{here}/specs/model"
    Path("specs/org/model").mkdir(parents=True)
    model = read(BASE.replace("org/model", "org/model, tokenizer: bytes")).model
    assert (model.name, model.tokenizer) == (f"{here}/specs/org/model", "bytes")


def test_a_sources_path_and_columns_stay_text():
    data, _ = parse("data: {train: [{path: 2024, weight: 2}], columns: {text: no}}", "job.yaml")
    assert data["data"] == {"train": [{"path": "2024", "weight": 2}], "columns": {"text": "no"}}
