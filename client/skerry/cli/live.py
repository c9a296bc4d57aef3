"""Following a job: a live view on a terminal, a line an event elsewhere."""

import math
import re
from collections import deque

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from skerry import events
from skerry.cli.layout import summary
from skerry.cli.terminal import counted, duration, plain, state_text, table, terminal, warning_text
from skerry.preview import SourceCounts
from skerry.sdk.blocking import Job

BARS = "▁▂▃▄▅▆▇█"
CURVE_WIDTH = 40
RECENT_STEPS = 20
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""In a sample they are spelt out, since they tell something of the model."""


def follow(job: Job) -> None:
    """Show the job until it is at rest."""
    console, progress = terminal(), Progress(job)
    if not console.is_interactive:
        for event in job.events():
            progress.update(event)
            if line := progress.line(event):
                console.print(line)
        return
    console.soft_wrap = False
    with Live(progress, console=console, refresh_per_second=4):
        for event in job.events():
            progress.update(event)
            in_view = isinstance(
                event, events.StepEvent | events.StateEvent | events.CheckpointEvent
            )
            if not in_view and (line := progress.line(event)):
                console.print(line)


class Progress:
    """What the events so far add up to."""

    def __init__(self, job: Job) -> None:
        self.title = job.id if job.name == job.id else f"{job.name} ({job.id})"
        self.state, self.reason, self.steps = job.state, job.reason, job.steps
        self.recent: deque[events.StepEvent] = deque(maxlen=RECENT_STEPS)
        self.losses: dict[int, float] = {}
        self.step = self.furthest = 0
        self.undone = 0
        """The furthest step before the last fall back."""
        self.saved: int | None = None
        self.recoveries = self.redone = 0
        self.evals: list[events.EvalEvent] = []
        self.spinner = Spinner("dots")

    def update(self, event: events.Event) -> None:
        match event:
            case events.StateEvent():
                self.state, self.reason = event.state, event.reason
            case events.DataEvent():
                self.steps = event.steps
            case events.EvalEvent():
                self.evals.append(event)
            case events.CheckpointEvent():
                self.saved = event.step
            case events.RecoveryEvent():
                self.recoveries += 1
                self._go_back(event.from_step)
            case events.StepEvent():
                self._go_back(event.step - 1)
                self.redone += event.step <= self.furthest
                self.step, self.furthest = event.step, max(self.furthest, event.step)
                self.recent.append(event)
                if event.loss is not None:
                    self.losses[event.step] = event.loss

    def line(self, event: events.Event) -> Text | None:
        match event:
            case events.StateEvent():
                return plain(f"{event.state}: {event.reason}" if event.reason else event.state)
            case events.PlanEvent():
                return plain(f"plan: {summary(event.plan)}")
            case events.DataEvent():
                held = f" and {event.eval_samples:,} held out" if event.eval_samples else ""
                since = f" after step {event.after_step}" if event.after_step else ""
                return plain(f"data{since}: {counts_text(event)}{held}")
            case events.WarningEvent():
                return warning_text(event.message)
            case events.EvalEvent():
                named = ", ".join(f"{name} {_loss(loss)}" for name, loss in event.sources.items())
                line = f"held-out loss {_loss(event.loss)} at step {event.step}"
                return plain(f"{line} ({named})" if named else line)
            case events.SampleEvent():
                return sample_text(event)
            case events.ChangeEvent():
                return change_text(event)
            case events.CheckpointEvent():
                return plain(f"checkpoint at step {event.step}")
            case events.RecoveryEvent():
                lost = self.furthest - event.from_step
                cost = f"{counted(lost, 'step')} to redo" if lost > 0 else "no step lost"
                line = f"recovered from step {event.from_step}, {cost}: {event.cause}"
                return plain(line, "yellow")
            case events.ResizeEvent():
                verb = "grew" if event.workers > event.workers_before else "shrank"
                sizes = f"from {event.workers_before} to {counted(event.workers, 'worker')}"
                return plain(f"{verb} {sizes} after step {event.step}", "yellow")
            case events.StepEvent():
                redone = "redone" * (event.step <= self.undone)
                parts = self._count(), *_results(event), *self._pace(), redone
                return plain("  ".join(filter(None, parts)))
        return None

    def __rich__(self) -> RenderableType:
        title = Text.assemble(plain(self.title, "bold"), "  ", state_text(self.state))
        self.spinner.update(text=title)
        parts: list[RenderableType] = [title if self.state.at_rest else self.spinner]
        if self.reason:
            parts.append(plain(self.reason))
        if self.recent:
            throughput, left = self._pace()
            bar = Table.grid(padding=(0, 2))
            bar.add_row(ProgressBar(self.steps, self.step, width=40), self._count(), left)
            rows = [("loss", f"{_loss(self.recent[-1].loss)}  {_curve([*self.losses.values()])}")]
            rows += [(name, _loss(value)) for name, value in self.recent[-1].metrics.items()]
            if self.evals:
                first, last = self.evals[0], self.evals[-1]
                start = f"  from {_loss(first.loss)} at step {first.step}" * (last is not first)
                rows.append(("held-out loss", _loss(last.loss) + start))
                rows += [(f"  {name}", _loss(loss)) for name, loss in last.sources.items()]
            rows.append(("throughput", throughput))
            if self.saved is not None:
                rows.append(("checkpoint", f"step {self.saved}"))
            if self.recoveries or self.redone:
                rows.append(
                    ("recoveries", f"{self.recoveries}, {counted(self.redone, 'step')} redone")
                )
            parts += [bar, table(None, rows)]
        return Group(*parts)

    def _go_back(self, step: int) -> None:
        while self.step > step:
            self.losses.pop(self.step, None)
            self.step, self.undone = self.step - 1, self.furthest

    def _count(self) -> str:
        return f"step {self.step}/{self.steps or '?'}"

    def _pace(self) -> tuple[str, str]:
        """Throughput and time left, by the recent steps."""
        steps = list(self.recent)  # the view is drawn by another thread
        steps = [step for step in steps if step.step > 1] or steps  # the first one warms up
        seconds = sum(step.step_s for step in steps)
        throughput = f"{sum(step.tokens for step in steps) / max(seconds, 1e-9):,.0f} tokens/s"
        if steps[-1].mfu is not None:
            throughput += f", MFU {steps[-1].mfu:.0%}"
        remaining = (self.steps or 0) - self.step
        if remaining <= 0 or self.state.at_rest:
            return throughput, ""
        return throughput, f"{duration(remaining * seconds / len(steps))} left"


def counts_text(counts: SourceCounts | events.DataEvent) -> str:
    found = [
        counted(counts.documents, "pair" if counts.get("pairs") else "document"),
        counted(counts.tokens, "token"),
        counted(counts.targets, "target"),
        f"{counts.cut:,} cut" * bool(counts.cut),
        f"{counts.empty:,} empty" * bool(counts.empty),
        f"{counts.normalized:,} normalized" * bool(counts.normalized),
        counted(counts.samples, "sample"),
    ]
    return ", ".join(filter(None, found))


def change_text(event: events.ChangeEvent) -> Text:
    return plain(f"changed after step {event.step}: {'; '.join(map(str, event.changes))}", "yellow")


def sample_text(event: events.SampleEvent) -> Text:
    """Each line has a margin, so that none of the model's can pass for one of Skerry's."""
    lines = [plain(f"sample at step {event.step}")]
    for margin, text, style in (">", event.prompt, "dim"), ("|", event.text, ""):
        spelt = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
        lines += (plain(f"  {margin} {line}", style) for line in spelt.split("\n"))
    return Text("\n").join(lines)


def _results(step: events.StepEvent) -> list[str]:
    if step.loss is None:
        return ["skipped: not finite" if step.tokens else "skipped: no target"]
    return [f"{name} {_loss(value)}" for name, value in {"loss": step.loss, **step.metrics}.items()]


def _loss(loss: float | None) -> str:
    return "none" if loss is None else f"{loss:.4f}"


def _curve(losses: list[float]) -> str:
    """The whole run in a row of bars, each the mean of as many steps."""
    if not losses:
        return ""
    span = math.ceil(len(losses) / CURVE_WIDTH)
    runs = (losses[start : start + span] for start in range(0, len(losses), span))
    means = [sum(run) / len(run) for run in runs]
    low, height = min(means), max(means) - min(means) or 1
    return "".join(BARS[round((mean - low) / height * (len(BARS) - 1))] for mean in means)
