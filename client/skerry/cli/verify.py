"""`skerry verify`: does this layout compute what one process would?"""

import tempfile
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel
from typer import Exit, Option

from skerry.cli.embedded import local_service
from skerry.cli.extras import require
from skerry.cli.layout import summary
from skerry.cli.local import as_spec_errors, check_room, read_local_spec
from skerry.cli.options import Json, Overrides, SpecFile
from skerry.cli.terminal import print_json, say, table, terminal, waiting
from skerry.faults import SkerryError
from skerry.plan import Plan
from skerry.rules.cohorts import cohorts
from skerry.rules.merges import Merging
from skerry.rules.replicas import is_narrow
from skerry.sdk.blocking import Client
from skerry.spec import JobSpec

Changes = dict[str, int | str]
"""Of `distopt`, by key."""


class Difference(BaseModel):
    difference: float
    limit: float
    where: str


class Verdict(BaseModel):
    ok: bool
    steps: int
    loss: Difference
    grad_norm: Difference
    weights: Difference
    metrics: dict[str, Difference]


def verify(
    spec: SpecFile,
    steps: Annotated[int, Option(min=1, metavar="N", help="Steps to compare.")] = 10,
    remote: Annotated[
        bool, Option("--remote", help="Run the layout on the server at SKERRY_URL.")
    ] = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Run a few steps in the spec's layout and in one plain process, and compare them."""
    job_spec = read_local_spec(spec, overrides or ())
    require("verify", "worker")
    if (lora := job_spec.lora) and not find_spec("peft"):
        raise SkerryError("skerry verify judges LoRA by peft. To install:\n  pip install peft")
    from skerry_worker import tasks
    from skerry_worker.runtime import verification

    with tempfile.TemporaryDirectory(prefix="skerry-verify-") as scratch:
        with as_spec_errors():
            dropout = verification.dropout_in_use(job_spec, scratch)
        exchange = _comparable_exchange(job_spec, steps)
        job_spec, model = _shortened(job_spec, steps, dropout, exchange), Path(scratch, "model")
        with Client() if remote else local_service("verify", job_spec.workers()) as client:
            with waiting("Training in the spec's layout"):
                check_room(job_spec, client, upload=remote)
                job = client.submit(job_spec, upload=remote).wait()
            job.download(model)
            metrics = list(job.metrics())
        assert job.plan
        with waiting("Training in one process"):
            pinned, exact = job.spec["model"], not _rounds(job_spec, job.plan)
            if job_spec.lora:
                job_spec.lora.adapter_revision = job.spec["lora"].get("adapter_revision")
            job_spec.model.revision = pinned.get("revision")
            job_spec.model.tokenizer_revision = pinned.get("tokenizer_revision")
            dataset = tasks.dataset_of(job_spec, scratch)
            blocks = cohorts(job_spec, job.plan)
            found = verification.differences(
                job_spec, dataset, scratch, metrics, model, exact, blocks
            )

    rows = {name: Difference(**row._asdict()) for name, row in found.items()}
    verdict = _judge(rows, len(metrics))
    if as_json:
        print_json(verdict)
    else:
        dropout += ["lora.dropout"] * bool(lora and lora.dropout)
        _show(verdict, job.plan, _notes(job_spec, dropout, exchange, len(blocks)))
    raise Exit(0 if verdict.ok else 1)


def _comparable_exchange(spec: JobSpec, steps: int) -> Changes:
    """What to change so that no rounding hides an error, and merges fall within so few steps."""
    given, changes = spec.distopt, Changes()
    merges = given.cross_block_every > 1
    if is_narrow(wire) if (wire := given.cross_block_dtype) else merges:
        changes["cross_block_dtype"] = "fp32"
    if merges:
        merging = Merging.of(spec, steps)
        if given.cross_block_warmup == "auto" or merging.warmup > steps // 5:
            changes["cross_block_warmup"] = steps // 5
        if merging.delay > steps // 3:
            changes["cross_block_delay"] = steps // 3
    return changes


def _shortened(spec: JobSpec, steps: int, dropout: list[str], exchange: Changes) -> JobSpec:
    data = spec.model_dump(mode="json", exclude_unset=True)
    data["train"] |= {"steps": steps, "epochs": None, "eval_every": None, "sample_prompts": []}
    data["data"]["eval"], data["report_to"] = None, []
    data["checkpoint"] = data.get("checkpoint", {}) | {"keep_best": False}
    data["distopt"] = data.get("distopt", {}) | exchange
    if spec.lora:
        data["lora"] |= {"dropout": 0.0, "merge": True}
    for path in dropout:
        *parents, name = "config", *path.split(".")
        holder = data["model"]
        for parent in parents:
            holder[parent] = holder.get(parent) or {}
            holder = holder[parent]
        holder[name] = 0.0
    return JobSpec.parse(data)


def _rounds(spec: JobSpec, plan: Plan) -> bool:
    return "bf16" in (plan.precision, *dict(spec.distopt).values())


def _judge(rows: dict[str, Difference], steps: int) -> Verdict:
    ok = all(row.difference <= row.limit for row in rows.values())
    fixed = {name: rows.pop(name) for name in ("loss", "grad_norm", "weights")}
    return Verdict(ok=ok, steps=steps, metrics=rows, **fixed)


def _notes(spec: JobSpec, dropout: list[str], exchange: Changes, blocks: int) -> Iterator[str]:
    if dropout:
        yield f"Set to 0 in both runs: {', '.join(dropout)}."
    if exchange:
        settings = ", ".join(f"distopt.{key}: {value}" for key, value in exchange.items())
        yield f"Set in both runs: {settings}."
    if blocks > 1:
        yield f"The one process plays {blocks} blocks that train apart, and merges them."
    elif spec.distopt.cross_block_every > 1:
        yield "No blocks trained apart in this layout, so merges were not checked."


def _show(verdict: Verdict, plan: Plan, notes: Iterable[str]) -> None:
    rows = {
        "Loss (relative)": verdict.loss,
        **{f"{name} (relative)": row for name, row in verdict.metrics.items()},
        "Gradient norm (relative)": verdict.grad_norm,
        "Weights (absolute)": verdict.weights,
    }
    say(summary(plan))
    for note in notes:
        say(note, "dim")
    terminal().print(
        table(
            ("", "Largest difference", "Limit", "Where"),
            [(name, f"{r.difference:.1e}", f"{r.limit:.1e}", r.where) for name, r in rows.items()],
        )
    )
    outcome, style = ("matches", "green") if verdict.ok else ("differs from", "red")
    say(f"Over {verdict.steps} steps the layout {outcome} one process.", style)
