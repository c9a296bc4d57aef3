"""`skerry run`: a service of its own for one job."""

import math
import os
from pathlib import Path

from typer import Exit

from skerry.cli.embedded import local_service
from skerry.cli.jobs import default_output, report
from skerry.cli.options import Json, Output, Overrides, SpecFile
from skerry.cli.terminal import plain, terminal, waiting
from skerry.faults import SpecError
from skerry.sdk.blocking import Client
from skerry.sdk.local import absent_paths, given_fields
from skerry.spec import JobSpec

LOG_LINES_ON_FAILURE = 30


def run(
    spec: SpecFile, output: Output = None, overrides: Overrides = None, as_json: Json = False
) -> None:
    """Train one job here, with no set-up, and save the model."""
    job_spec = JobSpec.from_file(spec, overrides or ())
    if absent := list(absent_paths(given_fields(job_spec))):
        raise SpecError(absent)
    _check_writable(output or Path("out"))
    notes = terminal(stderr=True)
    with local_service("run", _workers(job_spec)) as client:
        with waiting("Reading the model"):
            if _may_not_fit(job_spec, client):
                client.plan(job_spec, upload=False)  # refuses what the queue would keep for ever
            job = client.submit(job_spec, upload=False)
        try:
            report(job, as_json)
        except Exit:
            # The logs end with the service. Before the first attempt, the reason says it all.
            for line in job.logs()[-LOG_LINES_ON_FAILURE:] if job.attempt else []:
                notes.print(plain(f"[rank {line.rank}] {line.text}", "dim"))
            raise
        folder = job.download(output or default_output(job))
    terminal(stderr=as_json).print(plain(f"The model is in {folder}"))


def _workers(spec: JobSpec) -> int:
    """The fewest workers that the spec can run on."""
    degrees = {name: degree for name, degree in spec.parallel if degree != "auto"}
    if isinstance(share := spec.train.device_microbatch_size, float):
        degrees["sequence"] = round(1 / share)
    return spec.resources.workers or math.prod(degrees.values())


def _may_not_fit(spec: JobSpec, client: Client) -> bool:
    """CPU slots are made to measure, but GPUs and the size of a block are not."""
    on_gpus = spec.resources.device == "cuda" or client.cluster().gpus > 0
    return on_gpus or spec.network.gpus_per_block is not None


def _check_writable(folder: Path) -> None:
    """Now, since the model would be lost with the service."""
    folder = folder.expanduser().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise SpecError.at("--output", f"{nearest} is not a folder that you can write to.")
