"""`skerry data`: what the model would see, and which of it would be learned."""

import tempfile
from collections.abc import Iterator
from typing import Annotated

from rich.text import Text
from typer import Option

from skerry.cli.extras import lacking
from skerry.cli.live import counts_text
from skerry.cli.local import as_spec_errors, read_local_spec
from skerry.cli.options import Json, NoUpload, Overrides, SpecFile
from skerry.cli.terminal import counted, plain, print_json, say, terminal, waiting, warning_text
from skerry.messages.tasks import Preview
from skerry.preview import MAX_SAMPLES, SAMPLES, DataPreview, Sample, SourcePreview
from skerry.sdk.blocking import Client
from skerry.spec import JobSpec
from skerry.spec.paths import names_a_job

SIDES = ("chosen", "rejected")


def data(
    spec: SpecFile,
    samples: Annotated[
        int, Option(min=0, max=MAX_SAMPLES, metavar="N", help="Samples to show of each source.")
    ] = SAMPLES,
    remote: Annotated[
        bool, Option("--remote", help="Read the data on the server at SKERRY_URL.")
    ] = False,
    overrides: Overrides = None,
    no_upload: NoUpload = False,
    as_json: Json = False,
) -> None:
    """Show the first samples of a job's data, with their targets marked. Nothing trains."""
    with waiting("Reading the data"):
        job_spec = JobSpec.from_file(spec, overrides or ())
        if remote or no_upload or lacking("worker") or names_a_job(job_spec.model_dump()):
            found = Client().preview(job_spec, samples=samples, upload=not no_upload)
        else:
            found = _preview_here(read_local_spec(spec, overrides or ()), samples)
    if as_json:
        print_json(found)
        return
    for source in found.sources:
        terminal().print(*_source_lines(source), sep="\n", end="\n\n")
    say("The loss counts what is in ⟦brackets⟧.", "dim")
    for message in found.warnings:
        terminal().print(warning_text(message))


def _preview_here(spec: JobSpec, samples: int) -> DataPreview:
    from skerry_worker import tasks

    with tempfile.TemporaryDirectory(prefix="skerry-data-") as scratch, as_spec_errors():
        return tasks.run(Preview(spec=spec, storage=scratch, samples=samples))


def _source_lines(source: SourcePreview) -> Iterator[Text]:
    weight = f", weight {source.weight:g}" * (source.weight != 1)
    label = f", named {source.label}" * bool(source.label)
    yield plain(f"{source.field}: {source.name}{weight}{label}", "bold")
    yield plain(counts_text(source) + " in its first part" * (not source.complete))
    for number, sample in enumerate(source.first, 1):
        yield from _sample_lines(number, sample, source.pairs)


def _sample_lines(number: int, sample: Sample, is_pair: bool) -> Iterator[Text]:
    for at, spans in enumerate(sample.documents, 1):
        which = SIDES[at - 1] if is_pair else f"document {at} of {len(sample.documents)}"
        yield plain(f"\n── sample {number}, {which}", "cyan")
        yield Text.assemble(
            *(plain(f"⟦{s.text}⟧", "green") if s.target else plain(s.text, "dim") for s in spans)
        )
    if sample.padding:
        yield plain(f"── {counted(sample.padding, 'token')} of padding", "cyan")
