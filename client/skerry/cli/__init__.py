"""The `skerry` command."""

import io
import os
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_command

COMMANDS = (
    *("run.run", "verify.verify", "serve.serve", "node.node"),
    *("jobs.submit", "plan.plan", "data.data", "schema.schema"),
    *("jobs.ls", "jobs.show", "jobs.watch", "jobs.logs", "metrics.metrics", "jobs.samples"),
    *("jobs.cancel", "jobs.pause", "run.resume", "jobs.checkpoints", "jobs.download", "jobs.rm"),
    *("cluster.cluster", "cluster.doctor", "storage.du", "storage.gc"),
    *("cluster.drain", "cluster.undrain", "browser.web", "browser.dashboard", "token.token"),
)
"""Each one's module and name, in the order of `--help`."""


class _Commands(Mapping[str, object]):
    """Imports a command when it is asked for, so that none pays for the others' modules."""

    _modules = {name: module for module, name in (each.split(".") for each in COMMANDS)}

    def __getitem__(self, name: str) -> object:
        found = getattr(import_module(f"skerry.cli.{self._modules[name]}"), name)
        if isinstance(found, typer.Typer):
            return get_command(found)
        alone = typer.Typer(add_completion=False, rich_markup_mode=None)
        alone.command()(found)
        return get_command(alone)

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)


class _LazyGroup(TyperGroup):
    def __init__(self, **options: Any) -> None:
        options["commands"] = _Commands()
        super().__init__(**options)


app = typer.Typer(
    cls=_LazyGroup,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"skerry {version('skerry')}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train language models on clusters of fast blocks with slow links between them."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":
        sys.stdout.reconfigure(encoding="utf-8")  # the C locale, where a job's name would not print
    # Before the first model: this process, and each that it starts, would search every package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    from skerry.cli.terminal import note
    from skerry.faults import SkerryError
    from skerry.sdk.errors import JobError

    try:
        app(arguments, prog_name="skerry")
    except SkerryError as error:
        note(error, "red")
        sys.exit(1 if isinstance(error, JobError) else 2)
    except OSError as error:
        note(f"{error.filename}: {error.strerror}." if error.filename else error, "red")
        sys.exit(2)
