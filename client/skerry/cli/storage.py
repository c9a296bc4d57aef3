"""`skerry du` and `skerry gc`."""

from collections.abc import Sequence
from typing import Annotated

from typer import Option

from skerry.cli.options import Json
from skerry.cli.terminal import (
    counted,
    print_json,
    print_table,
    say,
    size,
    terminal,
    waiting,
    warning_text,
)
from skerry.sdk.blocking import Client
from skerry.usage import Use

SHOWN = 20

Everything = Annotated[bool, Option("--all", help=f"List more than the largest {SHOWN}.")]


def du(
    owner: Annotated[
        str | None, Option(metavar="NAME", help="Only this owner's. For admins.")
    ] = None,
    everything: Everything = False,
    as_json: Json = False,
) -> None:
    """Show what takes the storage's room, by kind, owner and job."""
    with waiting("Listing the storage"):
        use = Client().du(owner)
    if as_json:
        print_json(use)
        return
    kinds = [(_label(kind), size(count)) for kind, count in use.kinds.items()]
    free = [] if use.free_bytes is None else [("Free", size(use.free_bytes))]
    print_table(None, [*kinds, ("Total", size(use.bytes)), *free])
    owners = [(each.owner, *_sizes(each)) for each in use.owners]
    _print_largest(("Owner", "Size", "Of which"), owners, everything)
    jobs = [
        (job.id, job.name or "", job.owner or "", job.state or "unknown here", *_sizes(job))
        for job in use.jobs
    ]
    _print_largest(("Job", "Name", "Owner", "State", "Size", "Of which"), jobs, everything)
    for warning in use.warnings:
        terminal(stderr=True).print(warning_text(warning))


def gc(
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be removed.")] = False,
    unused_upload_days: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Also uploads that no job names, once N days old."),
    ] = None,
    everything: Everything = False,
    as_json: Json = False,
) -> None:
    """Remove abandoned drafts, and tokens over the cache's limit. For admins."""
    with waiting("Listing the storage"):
        done = Client().gc(dry_run=dry_run, unused_upload_days=unused_upload_days)
    if as_json:
        print_json(done)
        return
    amount = f"{size(done.bytes)} in {counted(len(done.removed), 'item')}"
    verb = "Would remove" if dry_run else "Removed"
    say(f"{verb} {amount}." if done.removed else "There is nothing to remove.")
    largest = sorted(done.removed, key=lambda each: -each.bytes)
    rows = [(_label(each.kind), size(each.bytes), each.path) for each in largest]
    _print_largest(("Kind", "Size", "Path"), rows, everything)
    for warning in done.warnings:
        terminal(stderr=True).print(warning_text(warning))


def _label(kind: str) -> str:
    return kind.replace("_", " ").capitalize()


def _sizes(use: Use) -> tuple[str, str]:
    kinds = (f"{_label(kind).lower()} {size(count)}" for kind, count in use.kinds.items())
    return size(use.bytes), ", ".join(kinds)


def _print_largest(headers: Sequence[str], rows: Sequence[Sequence[str]], everything: bool) -> None:
    if rows:
        print()
        print_table(headers, rows if everything else rows[:SHOWN])
    if not everything and len(rows) > SHOWN:
        say(f"And {len(rows) - SHOWN:,} smaller. --all lists them.")
