"""Prometheus metrics of the jobs: counts for all, and series of their own for the few that live."""

import math
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import get_args

from prometheus_client import Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from skerry.events import Event, StepEvent
from skerry.spec.job import TrackerName
from skerry_service.store import Job, Store
from skerry_service.store.census import RECENT_STEPS, Census, Record, Standing

WAIT_BUCKETS = (1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 24 * 3600)
GAUGES = {
    "state_since_timestamp_seconds": "When the job entered its present state.",
    "workers": "Ranks that the job has placed.",
    "step": "The last step done. It goes back when the job falls back on a checkpoint.",
    "steps": "The job's length.",
    "loss": "The last step's loss. NaN if the step was skipped.",
    "eval_loss": "The last held-out loss. NaN if it is not finite.",
    "grad_norm": "The last step's gradient norm, before clipping. NaN if it was skipped.",
    "objective": "The last step's other figures, such as router_loss, by metric.",
    "nonfinite_steps": f"Of the last {RECENT_STEPS} steps, those with no finite loss or gradient.",
    "learning_rate": "The last step's learning rate.",
    "tokens_per_second": "Target tokens a second in the last step.",
    "mfu_ratio": "Model FLOPs utilization in the last step, on GPUs.",
    "peak_memory_bytes": "Peak memory of the fullest rank.",
    "step_seconds": "The last step's time, by part. The parts add up to the whole.",
    "step_bytes": "The last step's payload over all ranks, by network.",
    "last_step_timestamp_seconds": "When the job last finished a step.",
    "last_checkpoint_timestamp_seconds": "When the job last committed a checkpoint.",
    "last_checkpoint_step": "The step of that checkpoint.",
    "failed_timestamp_seconds": "When the job failed, if that was in the last hour.",
}
"""Each is `skerry_job_NAME`."""

Sample = tuple[str, float | None, dict[str, str]]


class JobMetrics:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._census = Census()
        self._lock = threading.Lock()
        # Kept here and not read from the store, where deleting a job would make it fall.
        self._waits = Histogram(
            "skerry_queue_wait_seconds",
            "Time from a job's submission to its first start.",
            buckets=WAIT_BUCKETS,
            registry=None,
        )
        store.at_first_start.append(lambda wait: self._waits.observe(max(0, wait.total_seconds())))

    def collect(self) -> list[Metric]:
        with self._lock, self._store.reading() as session:
            now = datetime.now(UTC)
            standing = self._census.take(session, now)
            unsent = _unsent(self._store.deliveries.waiting_jobs())
            return [*_of_all(standing, now), *self._waits.collect(), *_of_each(standing), unsent]


def _unsent(waiting: dict[str, int]) -> Metric:
    jobs = GaugeMetricFamily(
        "skerry_tracker_waiting_jobs",
        "Finished jobs of which a tracker still lacks some events.",
        labels=["tracker"],
    )
    for tracker in get_args(TrackerName):
        jobs.add_metric([tracker], waiting.get(tracker, 0))
    return jobs


def _of_all(standing: Standing, now: datetime) -> Iterator[Metric]:
    jobs = GaugeMetricFamily("skerry_jobs", "Stored jobs, by state.", labels=["state"])
    for state, count in standing.counts.items():
        jobs.add_metric([state.value], count)
    yield jobs
    yield GaugeMetricFamily(
        "skerry_queue_longest_wait_seconds",
        "The longest that a job which is queued now has been so. 0 if there is none.",
        max(0, (now - (standing.queued_since or now)).total_seconds()),
    )


def _of_each(standing: Standing) -> list[Metric]:
    gauges = {name: GaugeMetricFamily(f"skerry_job_{name}", text) for name, text in GAUGES.items()}
    recoveries = CounterMetricFamily("skerry_job_recoveries", "Faults that the job has outlived.")

    def add(job: Job, name: str, value: float | None, labels: dict[str, str]) -> None:
        number = math.nan if value is None else value
        gauges[name].add_sample(gauges[name].name, _labels(job) | labels, number)

    for job, record in standing.live:
        recoveries.add_sample("skerry_job_recoveries_total", _labels(job), record.recoveries)
        for sample in _of_a_live_job(job, record):
            add(job, *sample)
    for job in standing.failed:
        assert job.finished_at
        add(job, "failed_timestamp_seconds", job.finished_at.timestamp(), {})
    return [*gauges.values(), recoveries]


def _of_a_live_job(job: Job, record: Record) -> Iterator[Sample]:
    if record.state_since:
        since = record.state_since.timestamp()
        yield "state_since_timestamp_seconds", since, {"state": job.state.value}
    yield "workers", len(job.workers), {}
    yield "step", job.step, {}
    if job.steps:
        yield "steps", job.steps, {}
    if evaluation := record.evaluation:
        yield "eval_loss", evaluation.loss, {}
    if checkpoint := record.checkpoint:
        yield "last_checkpoint_timestamp_seconds", _timestamp(checkpoint), {}
        yield "last_checkpoint_step", checkpoint.step, {}
    if step := record.step:
        yield "nonfinite_steps", sum(record.nonfinite), {}
        yield from _of_a_step(step)


def _of_a_step(step: StepEvent) -> Iterator[Sample]:
    yield "last_step_timestamp_seconds", _timestamp(step), {}
    yield "loss", step.loss, {}
    yield "grad_norm", step.grad_norm, {}
    for name, value in step.metrics.items():
        yield "objective", value, {"metric": name}
    yield "learning_rate", step.lr, {}
    yield "tokens_per_second", step.tokens_per_s, {}
    yield "peak_memory_bytes", step.peak_memory_bytes, {}
    if step.mfu is not None:
        yield "mfu_ratio", step.mfu, {}
    for part in ("data", "compute", "comm_wait", "update"):
        yield "step_seconds", step[f"{part}_s"], {"part": part}
    for network in ("in_block", "cross_block"):
        yield "step_bytes", step[f"{network}_bytes"], {"network": network}


def _labels(job: Job) -> dict[str, str]:
    """Not `job`, which Prometheus keeps for what it scrapes."""
    return {"job_id": job.id, "name": job.name, "owner": job.owner}


def _timestamp(event: Event) -> float | None:
    return event.time.timestamp() if event.time else None
