"""Names a library of the wrong version, before an import from it fails and says little."""

import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

_project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
for _needed in map(Requirement, _project["optional-dependencies"]["worker"]):
    if (
        _needed.name == "transformers"
        and (_found := version(_needed.name)) not in _needed.specifier
    ):
        sys.exit(f"This Python has transformers {_found}. Run: pip install '{_needed}'")
