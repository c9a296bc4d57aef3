"""Rewrites spec.md's tables and job.schema.json from the spec's model. Run it after a change."""

import json
import re
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from skerry import JobSpec
from skerry.described import Described, descriptions
from skerry.spec.job import SECTIONS
from skerry.spec.schema import job_schema_text

PAGE = Path(__file__).with_name("spec.md")
SCHEMA = PAGE.with_name("job.schema.json")
MARKER = "<!-- docs/spec_reference.py writes the rest of this page. -->"


def page() -> str:
    prose, _, _ = PAGE.read_text().partition(MARKER)
    top = [name for name in JobSpec.model_fields if name not in SECTIONS]
    tables = [_table("### Top level", JobSpec, top)]
    for name, section in SECTIONS.items():
        heading = f"### `{name}`\n\n{_meaning(JobSpec, name)}"
        tables.append(_table(heading, section, list(section.model_fields)))
    return "\n\n".join([prose + MARKER, *tables]) + "\n"


def _table(heading: str, model: type[Described], names: list[str]) -> str:
    fields = {name: model.model_fields[name] for name in names}
    rows = [
        f"| `{name}` | {_default(field)} | {_takes(field)} | {_meaning(model, name)} |"
        for name, field in fields.items()
    ]
    header = ["| Field | Default | Takes | Meaning |", "|---|---|---|---|"]
    return "\n".join([heading, "", *header, *rows])


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


def _takes(field: FieldInfo) -> str:
    """In the words with which the field refuses anything else."""
    try:
        TypeAdapter(field.rebuild_annotation()).validate_python(object())
    except ValidationError as error:
        return re.sub(r"^expected |, got .*", "", error.errors()[0]["msg"])
    return "anything"


def _meaning(model: type[Described], field: str) -> str:
    return " ".join(descriptions(model)[field].split())


if __name__ == "__main__":
    PAGE.write_text(page())
    SCHEMA.write_text(job_schema_text())
