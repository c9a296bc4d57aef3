"""`skerry schema`."""

from skerry.spec.schema import job_schema_text


def schema() -> None:
    """Print the spec's JSON Schema, with which an editor completes and checks a spec."""
    print(job_schema_text(), end="")
