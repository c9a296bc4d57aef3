"""Reading a spec file into plain data."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from skerry.faults import Fault


def read_spec(path: str | os.PathLike[str], overrides: Iterable[str]) -> tuple[Any, list[Fault]]:
    return yaml.safe_load(Path(path).read_text()), []
