"""The manual's code: run where the session's service is enough, and otherwise parsed."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from skerry import JobSpec
from skerry.spec.syntax import parse
from tests.docs import shell
from tests.docs.pages import PAGES, ROOT, TASKS, blocks
from tests.service.process import missing


def examples(page):
    def runs(block):
        return block.language == "sh" and shell.runs_here(block.text)

    return [block for block in page.blocks if runs(block) or block.language == "python"]


def test_each_language_has_its_check():
    checked = ("sh", "python", "yaml", "promql", "json", "text")  # the last two in test_outputs.py
    assert [str(block) for block in blocks() if block.language not in checked] == []


@pytest.mark.parametrize("block", blocks("yaml"), ids=str)
def test_a_spec_or_a_part_of_one_is_valid(block):
    given, faults = parse(block.text, str(block))
    assert not faults
    least = {"model": {"name": "a/b"}, "data": {"train": "a.txt"}, "train": {"steps": 1}}
    JobSpec.parse(least | given)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda p: p.name)
def test_an_example_spec_is_valid(path):
    JobSpec.from_file(path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
@pytest.mark.parametrize("block", blocks("sh"), ids=str)
def test_a_shell_example_parses(block):
    subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
    shell.check(block.text)


@pytest.mark.parametrize("page", [p for p in PAGES.values() if examples(p)], ids=str)
def test_a_pages_examples_run(page, reader):
    loads_the_model = any(block.language == "python" for block in page.blocks)
    reader.follow(page, examples(page), trains=loads_the_model)


@pytest.mark.parametrize("page", TASKS, ids=str)
def test_a_task_has_a_spec_that_its_commands_use(page):
    (file,) = (block.file for block in page.blocks if block.file)
    assert any(file in block.text for block in examples(page) if block.language == "sh")


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
@pytest.mark.parametrize("page", TASKS, ids=str)
def test_a_task_runs_at_full_length_with_the_hubs_models(page, reader):
    reader.changes.clear()
    reader.follow(page, examples(page), trains=True)


@pytest.mark.parametrize("block", blocks("promql"), ids=str)
def test_a_query_parses_and_names_the_metrics_of_its_page(block, tmp_path):
    for metric in re.findall(r"\w*skerry_\w+", block.text):
        assert metric in PAGES[block.page].code
    if not shutil.which("promtool"):
        missing("promtool is not installed: apt-get install prometheus")
    rules = {"groups": [{"name": "example", "rules": [{"record": "example", "expr": block.text}]}]}
    (tmp_path / "rules.yml").write_text(json.dumps(rules))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.yml"], check=True)


@pytest.mark.exhaustive
def test_the_readmes_run_trains_with_no_service(reader, monkeypatch):
    monkeypatch.setenv("SKERRY_HOME", str(reader.folder / "home"))
    lines = (
        words
        for b in PAGES["README.md"].blocks
        if b.language == "sh"
        for words in shell.commands(b.text)
    )
    (words,) = (words for words in lines if words[:2] == ["skerry", "run"])
    subprocess.run([sys.executable, "-m", *words], check=True, timeout=240)
    assert (reader.folder / "model/config.json").exists()


def test_commands_are_found_wherever_they_stand():
    text = "a=$(skerry ls | cut -f1)  # it's a note\nB=1 skerry serve \\\n  --port 1 > log &\n"
    found = [["skerry", "ls"], ["cut", "-f1"], ["skerry", "serve", "--port", "1"]]
    assert list(shell.commands(text)) == found


@pytest.mark.parametrize(
    "line", ["skerry sreve", "skerry serve --prot 1", "skerry ls --limit x", "make tset", "frob"]
)
def test_a_wrong_command_is_caught(line):
    with pytest.raises(
        Exception, match=r"no command|No such option|Invalid|valid|status 2|nothing"
    ):
        shell.check(line)
