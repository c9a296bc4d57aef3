"""Names a transformers of the wrong version, before an import from it fails and says little."""

import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

_project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
_requirements = map(Requirement, _project["optional-dependencies"]["worker"])
_needed = next(each for each in _requirements if each.name == "transformers")
if (_found := version(_needed.name)) not in _needed.specifier:
    sys.exit(f"This Python has transformers {_found}. Run: pip install '{_needed}'")
