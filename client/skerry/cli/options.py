"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

SpecFile = Annotated[Path, Argument(metavar="SPEC", help="A job spec in YAML or JSON.")]
JobId = Annotated[str, Argument(metavar="JOB", help="A job's id.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY.PATH=VALUE", help="Override a field of the spec. Repeatable."),
]
Json = Annotated[bool, Option("--json", help="Print JSON alone on standard output.")]
Watch = Annotated[bool, Option("--watch", help="Follow the job until it ends.")]
NoUpload = Annotated[
    bool, Option("--no-upload", help="Take the spec's paths as the cluster's, and send no file.")
]
Output = Annotated[
    str | None,
    Option("--output", "-o", metavar="DIR|URI", help="The model's folder. Default: out/JOB."),
]
