"""Commands that submit a job, or look at and act on one."""

import json
import re
import time
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from skerry.checkpoints import WHICH
from skerry.cli.kept import KeptRun
from skerry.cli.layout import summary
from skerry.cli.live import change_text, follow, sample_text
from skerry.cli.options import JobId, Json, NoUpload, Output, Overrides, Watch
from skerry.cli.terminal import (
    counted,
    duration,
    note,
    plain,
    print_json,
    print_table,
    say,
    size,
    state_text,
    terminal,
    waiting,
    warning_text,
)
from skerry.faults import SkerryError, SpecError
from skerry.job import JobInfo, JobState
from skerry.sdk.blocking import Client, Job
from skerry.sdk.errors import ApiError, JobError, WaitTimeoutError
from skerry.sdk.places import place_at
from skerry.spec import JobSpec
from skerry.spec.files import read_changes, read_sweep


def submit(
    spec: Annotated[
        Path | None,
        Argument(metavar="[SPEC]", help="A job spec in YAML or JSON. With --from, a part of one."),
    ] = None,
    from_job: Annotated[
        str | None, Option("--from", metavar="JOB", help="Start from this job's spec.")
    ] = None,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="KEY.PATH=A,B,C", help="One job for each value. Repeatable, for a grid."),
    ] = None,
    watch: Watch = False,
    overrides: Overrides = None,
    no_upload: NoUpload = False,
    idempotency_key: Annotated[
        str | None, Option(metavar="KEY", help="The same key and spec give the same job.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Upload a job's local files and queue it. Prints its id."""
    if spec is None and from_job is None:
        raise SkerryError("Give a spec's file, or --from JOB.")
    overrides, values, upload = overrides or [], read_sweep(sweep or ()), not no_upload
    is_whole = from_job is None and not values
    given = (
        JobSpec.from_file(spec, overrides) if spec and is_whole else read_changes(overrides, spec)
    )
    for field in values:
        if any(each.partition("=")[0].strip() == field for each in overrides):
            raise SpecError.at(field, "both --set and --sweep give this. Keep one.")
    client, key = Client(), idempotency_key
    with waiting("Uploading and checking"):
        jobs = (
            client.sweep(given, values, from_job=from_job, idempotency_key=key, upload=upload)
            if values
            else [client.submit(given, from_job=from_job, idempotency_key=key, upload=upload)]
        )
    if values:
        _announce_sweep(jobs, watch, as_json)
    else:
        announce(jobs[0], watch, as_json)


def _announce_sweep(jobs: list[Job], watch: bool, as_json: bool) -> None:
    if as_json and not watch:
        print_json(jobs)
        return
    print(*(job.id for job in jobs), sep="\n", file=terminal(stderr=as_json).file, flush=True)
    listing = f"skerry ls --tag {jobs[0].tags[-1]}"
    note(f"Queued {counted(len(jobs), 'job')}. To list the sweep: {listing}")
    status = 0
    for job in jobs if watch else ():
        note(f"{job.name} ({job.id})")
        try:
            report(job, as_json)
        except Exit as failure:
            status = failure.exit_code
        except KeyboardInterrupt:
            note(f"The jobs go on. To list them: {listing}")
            raise
    raise Exit(status)


def ls(
    state: Annotated[JobState | None, Option(help="Only jobs in this state.")] = None,
    owner: Annotated[str | None, Option(metavar="NAME", help="Only this token's jobs.")] = None,
    tags: Annotated[
        list[str] | None,
        Option("--tag", metavar="TAG", help="Only jobs with this tag. Repeatable."),
    ] = None,
    search: Annotated[
        str | None,
        Option(metavar="WORDS", help="Only jobs with each word in a name, id, owner or tag."),
    ] = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="At most so many jobs.")] = 100,
    as_json: Json = False,
) -> None:
    """List jobs, newest first."""
    jobs = Client().jobs(state, limit, owner=owner, tag=tags, search=search)
    if as_json:
        print_json(jobs)
        return
    rows = [
        (
            job.id,
            job.name,
            job.owner,
            state_text(job.state),
            _step(job),
            f"{_age(job.created_at)} ago",
            ", ".join(job.tags),
        )
        for job in jobs
    ]
    heads = ["Job", "Name", "Owner", "State", "Step", "Submitted"]
    heads += ["Tags"] * any(job.tags for job in jobs)
    print_table(heads, [row[: len(heads)] for row in rows])


def show(job_id: JobId, as_json: Json = False) -> None:
    """Show a job's state, layout and workers."""
    job = served(job_id)
    if as_json:
        print_json(job)
        return
    facts = {
        "Job": job.id,
        "Name": job.name,
        "Owner": job.owner,
        "Tags": ", ".join(job.tags),
        "State": state_text(job.state),
        "Reason": job.reason,
        "Step": _step(job),
        "Model": job.model_step and job.state != JobState.SUCCEEDED and f"of step {job.model_step}",
        "Attempt": job.attempt if job.attempt > 1 else None,
        "Layout": job.plan and summary(job.plan),
        "Submitted": _clock(job.created_at),
        "Started": _clock(job.started_at),
        "Finished": _clock(job.finished_at),
    }
    print_table(None, [fact for fact in facts.items() if fact[1]])
    if job.dashboard_url:  # not in the table, which would fold it
        say(f"\n{_dashboard_line(job)}")
    if job.workers:
        rows = [(each.rank, each.node, each.block, each.pid or "") for each in job.workers]
        print()
        print_table(("Rank", "Node", "Block", "Process"), rows)
    for change in job.changes():
        terminal().print(change_text(change))
    for warning in job.warnings:
        terminal().print(warning_text(warning))


def watch(job_id: JobId, as_json: Json = False) -> None:
    """Follow a job until it ends. Ctrl-C leaves it running."""
    _watch(served(job_id), as_json)


def logs(
    job_id: JobId,
    rank: Annotated[int | None, Option(min=0, metavar="N", help="Only this rank's.")] = None,
    as_json: Json = False,
) -> None:
    """Print what a job's workers have printed."""
    for line in served(job_id).logs(rank):
        print(line.model_dump_json() if as_json else plain(f"[rank {line.rank}] {line.text}"))


def samples(
    job_id: JobId,
    step: Annotated[int | None, Option(min=0, metavar="N", help="Only this step's.")] = None,
    as_json: Json = False,
) -> None:
    """Show how a job's model has continued its sample prompts so far."""
    job = served(job_id)
    found = job.samples(step)
    if as_json:
        print_json(found)
        return
    for sample in found:
        terminal().print(sample_text(sample))
    if not found:
        when = "" if step is None else f" of step {step}"
        note(f"Job {job.id} has no sample{when}. It continues train.sample_prompts at evaluations.")


def cancel(job_id: JobId, as_json: Json = False) -> None:
    """Stop a job and free its devices."""
    job = served(job_id).cancel()
    print(job.model_dump_json() if as_json else f"{job.id} {job.state}")


def pause(job_id: JobId, as_json: Json = False) -> None:
    """Save a job and free its devices."""
    pause_and_tell(job := served(job_id))
    print(job.model_dump_json() if as_json else f"{job.id} {job.state} at step {job.step}")


def pause_and_tell(job: Job) -> None:
    """A save can wait for room in the storage, and the user is the one to make it."""
    told = None
    with waiting("Saving"):
        while True:
            try:
                job.pause(timeout=2)
                return
            except WaitTimeoutError:
                reason = job.reason
            except ApiError as error:
                if error.status != HTTPStatus.INSUFFICIENT_STORAGE:
                    raise
                reason = error.detail
                time.sleep(2)
            if reason and reason != told:
                note(told := reason, "yellow")


def checkpoints(job_id: JobId, as_json: Json = False) -> None:
    """List a job's checkpoints. `download --step` and job://JOB@STEP take any of them."""
    found = served(job_id).checkpoints()
    if as_json:
        print_json(found)
    elif not found:
        note(f"Job {job_id} has no checkpoint.")
    else:
        rows = [
            (
                each.step,
                size(each.bytes),
                "" if each.eval_loss is None else f"{each.eval_loss:.4f}",
                "best" * each.best,
            )
            for each in found
        ]
        print_table(("Step", "Size", "Held-out loss", ""), rows)


def download(
    job_id: JobId,
    folder: Annotated[str | None, Argument(metavar="DIR|URI", help="The same as --output.")] = None,
    output: Output = None,
    step: Annotated[
        str | None,
        Option(metavar="N|best|latest", help="A checkpoint's model, also while the job runs."),
    ] = None,
    traces: Annotated[bool, Option("--traces", help="Only the traces, of any job.")] = False,
    as_json: Json = False,
) -> None:
    """Download a job's model as a Hugging Face folder."""
    job = served(job_id)
    target = output or folder or default_output(job)
    if step is not None and (traces or not re.fullmatch(WHICH, step)):
        raise SpecError.at("--step", "expected a step, best or latest, and no --traces.")
    if traces:
        if not (files := [str(file) for file in job.download_traces(target)]):
            raise JobError(f"Job {job.id} has no trace. train.profile names the steps to trace.")
        print(json.dumps(files) if as_json else "\n".join(files))
        return
    model = None
    if step is not None:
        place_at(target).check()  # before the wait
        with waiting("Converting"):
            model = job.convert(step)
    with waiting("Downloading"):
        saved = job.download(target, model.id if model else None)
    if model:
        note(f"This is the model of step {model.step}.")
    if as_json:
        print_json(model.files if model else job.artifacts())
    else:
        print(saved)


def rm(job_id: JobId, as_json: Json = False) -> None:
    """Remove a finished job, or one that `run` kept, and its files."""
    job: JobInfo
    if kept := KeptRun.find(job_id):
        job = kept.job
        kept.discard()
    else:
        job = Client().job(job_id)
        job.delete()
    print(job.model_dump_json() if as_json else f"{job.id} removed")


def default_output(job: Job) -> Path:
    return Path("out", job.id)


def announce(job: Job, watch: bool, as_json: bool) -> None:
    """Of a job that has just been queued."""
    if watch:
        print(job.id, file=terminal(stderr=as_json).file, flush=True)
        if job.dashboard_url and not as_json:
            note(_dashboard_line(job))
        _watch(job, as_json)
    elif as_json:
        print_json(job)
    else:
        print(job.id)
        if job.reason:
            note(f"{job.state}: {job.reason}")
        if job.dashboard_url:
            note(_dashboard_line(job))


def report(job: Job, as_json: bool) -> None:
    """Follow the job to its end. Exits with status 1 if it failed or was cancelled."""
    if as_json:
        for event in job.events():
            print_json(event)
    else:
        follow(job)
    if job.state in (JobState.FAILED, JobState.CANCELLED):
        if not terminal().is_interactive or as_json:
            outcome = f"Job {job.id} {job.state}. {job.reason or ''}"
            note(outcome.rstrip())
        raise Exit(1)


def served(job_id: str) -> Job:
    if KeptRun.find(job_id):
        raise SkerryError(
            f"Job {job_id} belongs to a `skerry run`, so no service knows it. If that has stopped, "
            f"`skerry resume {job_id}` goes on with it, and `skerry rm {job_id}` discards it."
        )
    return Client().job(job_id)


def _watch(job: Job, as_json: bool) -> None:
    try:
        report(job, as_json)
    except KeyboardInterrupt:
        note(f"The job goes on. To stop it: skerry cancel {job.id}")
        raise


def _dashboard_line(job: Job) -> str:
    return f"Ray dashboard: {job.dashboard_url}"


def _step(job: Job) -> str:
    return f"{job.step}/{job.steps}" if job.steps else str(job.step)


def _age(time: datetime) -> str:
    return duration(max(1, round((datetime.now(UTC) - time).total_seconds())))


def _clock(time: datetime | None) -> str | None:
    return time.astimezone().strftime("%Y-%m-%d %H:%M:%S") if time else None
