"""The wheel, and the base install's promise to need neither Ray nor torch."""

import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.client.specs import tiny

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def needed(requirements, extras=("",)):
    """The distributions that these requirements pull in."""
    for requirement in map(Requirement, requirements):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in extras):
            yield (found := distribution(requirement.name))
            yield from needed(found.requires or [], ("", *requirement.extras))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(command, cwd=ROOT, check=True, timeout=120)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        yield archive


@pytest.fixture(scope="module")
def base_install(wheel, tmp_path_factory):
    """Runs `skerry` where Python finds only the wheel and its declared dependencies."""
    site = tmp_path_factory.mktemp("site")
    wheel.extractall(site)
    for found in needed(PROJECT["dependencies"]):
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))

    def skerry(*arguments):
        command = [sys.executable, "-S", "-E", "-m", "skerry", *arguments]
        return subprocess.run(command, cwd=site, capture_output=True, text=True, timeout=60)

    return skerry


def test_the_wheel_holds_every_file_of_the_packages(wheel):
    files = {
        path.relative_to(ROOT / top).as_posix()
        for top in ("client", "service", "worker")
        for path in (ROOT / top).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files


def test_the_base_install_runs_the_command_line(base_install):
    assert base_install("--version").stdout == f"skerry {PROJECT['version']}\n"


def test_run_on_the_base_install_gives_the_pip_command(base_install, corpus, tmp_path):
    (tmp_path / "job.yaml").write_text(str(tiny(corpus)))
    result = base_install("run", tmp_path / "job.yaml")
    assert result.returncode == 2
    assert "pip install 'skerry[all]'" in result.stderr


def test_everything_that_the_extras_name_is_pinned():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned = {canonicalize_name(line.partition("==")[0]) for line in lines if "==" in line}
    named = sum(PROJECT["optional-dependencies"].values(), PROJECT["dependencies"])
    assert {canonicalize_name(Requirement(line).name) for line in named} - pinned == {"skerry"}


def test_the_spec_loads_without_yaml_or_the_sdk_since_workers_import_it():
    code = "import sys, skerry.spec; print({'yaml', 'httpx', 'skerry.sdk'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
