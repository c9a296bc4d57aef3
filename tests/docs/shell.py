"""The commands of a shell example, and checks that need not run them."""

import os
import re
import shlex
import subprocess
import tomllib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from typer.main import get_command

from skerry.cli import app
from tests.docs.pages import ROOT

LOCAL = "http://127.0.0.1:8470"
OWN_SERVICE = ("serve", "verify", "node")
"""Commands of Skerry that start a Ray, and are only parsed."""
PLAIN_TOOLS = {"api", "cat", "curl", "cut", "sha256sum"}
"""They touch only the working folder and the service. `api` is the function of api.md."""
HOST_TOOLS = {
    ".",
    "cd",
    "cp",
    "echo",
    "export",
    "install",
    "kubectl",
    "openssl",
    "tr",
    "umask",
    "useradd",
}
"""Never run. Only the files of this repository that they name are checked."""


def commands(text):
    """Each simple command as its words, those inside `$(...)` too."""
    text = re.sub(r"^\w+\(\) \{(.*)\}$", r"\1", text.replace("\\\n", " "), flags=re.MULTILINE)
    inner = re.findall(r"\$\(([^()]*)\)", text)
    text = re.sub(r"\$\([^()]*\)", "1", text)
    text = re.sub(r"(?m)(^|\s)#\s.*", "", "\n".join([*inner, text]))
    lexer = shlex.shlex(text + "\n", posix=True, punctuation_chars="\n;&|()<>")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " ", True, ""
    words = []
    for word in lexer:
        if word in ("<", ">", ">>"):
            next(lexer)
        elif word and not word.strip("\n;&|()"):
            if words:
                yield words
            words = []
        elif words or not re.match(r"\w+=|sudo$", word):
            words.append(word)


def runs_here(text):
    """Whether the example needs nothing but the service and a folder."""
    addresses = re.findall(r"\w+://[\w.:-]+", text)
    elsewhere = [each for each in addresses if each != LOCAL and not each.startswith("upload:")]
    programs = {words[0] for words in commands(text)}
    if "curl" in programs and LOCAL not in text and "$SKERRY_URL" not in text:
        return False
    writes_outside = re.search(r"(>|-o|--output) *[/~]", text)
    return programs <= {"skerry", *PLAIN_TOOLS} and not elsewhere and not writes_outside


def check(text):
    """Everything that can be known of an example without running it."""
    folder = ROOT
    for words in commands(text):
        program, arguments = words[0], words[1:]
        if program == "cd":
            folder = ROOT / arguments[0]
        _check_paths(words, folder)
        if parser := PARSERS.get(Path(program).name):
            parser(arguments)
        else:
            known = program in PLAIN_TOOLS | HOST_TOOLS or "/" in program
            assert known, f"nothing checks {program}: add it to tests/docs/shell.py"


def skerry_command(arguments):
    """The command that the first words name, and the other words."""
    command = _skerry()
    while arguments and not arguments[0].startswith("-") and hasattr(command, "commands"):
        assert arguments[0] in command.commands, f"skerry has no command {arguments[0]}"
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, arguments


@cache
def _skerry():
    return get_command(app)


def _parse_skerry(arguments):
    command, rest = skerry_command(arguments)
    command.make_context("skerry", rest)


def _parse_ray(arguments):
    from ray.scripts.scripts import cli

    cli.commands[arguments[0]].make_context("ray", arguments[1:])


def _make(arguments):
    subprocess.run(["make", "--dry-run", "-C", ROOT, *arguments], check=True, capture_output=True)


def _pip(arguments):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extras in re.findall(r"\[(.*?)\]", " ".join(arguments)):
        assert set(extras.split(",")) <= set(project["optional-dependencies"])


def _python(arguments):
    if arguments[0] == "-m":
        assert find_spec(arguments[1]), f"there is no module {arguments[1]}"


def _docker(arguments):
    if arguments[0] == "run":  # the image's entry point is `skerry`
        image = next(at for at, word in enumerate(arguments) if word.startswith("skerry:"))
        _parse_skerry(arguments[image + 1 :] or ["serve"])


def _sbatch(arguments):
    if "skerry" in arguments:
        _parse_skerry(arguments[arguments.index("skerry") + 1 :])


def _systemctl(arguments):
    for unit in (word for word in arguments if word.startswith("skerry")):
        assert (ROOT / f"deploy/systemd/{unit}.service").exists(), f"there is no unit {unit}"


def _check_paths(words, folder):
    for word in words:
        if re.match(r"(benchmarks|deploy|docs|examples|tests)/", word):
            assert list(ROOT.glob(word.rstrip("/"))), f"there is no {word}"
    if words[0].startswith("./"):
        assert os.access(folder / words[0], os.X_OK), f"there is no program {words[0]}"


PARSERS = {
    "skerry": _parse_skerry,
    "ray": _parse_ray,
    "make": _make,
    "pip": _pip,
    "python": _python,
    "python3": _python,
    "docker": _docker,
    "sbatch": _sbatch,
    "systemctl": _systemctl,
}
