"""While blocks are apart: each cohort's account of a step crosses beside the next steps."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import torch
from torch import Tensor

from skerry_worker.runtime.bootstrap.mesh import Mesh
from skerry_worker.runtime.training.trainer import Signals, Totals

Announce = Callable[[Totals, list[list[float]]], object]
"""Takes the totals of the global batch, and each rank's figures."""

_FIELDS = "count", "targets", "loss", "grad_norm"


class Bulletins:
    """Every rank makes the same calls. A cohort's first rank speaks and listens for it."""

    def __init__(self, mesh: Mesh, lag: int, sender: Executor) -> None:
        """Wishes are granted `lag` steps after the one in which they were made."""
        self.mesh, self.lag = mesh, lag
        self._sender, self._listener = sender, ThreadPoolExecutor(1, "bulletins")
        self._wishes: dict[int, Future[Signals]] = {}
        """All ranks', by the step in which they were made."""
        self._next_save = 0

    def post(
        self,
        step: int,
        totals: Totals,
        figures: Sequence[float],
        wishes: Signals,
        announce: Announce,
    ) -> None:
        if wishes.save and step >= self._next_save:  # the wish lasts until it is granted
            self._next_save = step + self.lag + 1
        else:
            wishes = wishes._replace(save=False)
        sent = self._sender.submit(self._send, [*tally(totals), *figures, *wishes])
        if self.mesh.cohort.index == 0:
            self._wishes.pop(step - self.lag, None)
            self._wishes[step] = self._listener.submit(self._hear, sent, totals, announce)

    def signals(self, step: int) -> Signals:
        """On a cohort's first rank, what is granted in this step. It may be asked again."""
        return self._wait(step - self.lag)

    def finish(self) -> None:
        """Wait until every step so far has been announced."""
        for step in self._wishes:
            self._wait(step)

    def _wait(self, step: int) -> Signals:
        if step not in self._wishes:
            return Signals()
        waiting = self.mesh.backend.meter.during("waiting", None, crosses_blocks=True)
        with waiting, self.mesh.leaders.blocking("all_gather"):
            return self._wishes[step].result()

    def _send(self, row: list[float]) -> Callable[[], Tensor] | None:
        if not (rows := self.mesh.cohort.gather_in_background(row)):
            return None
        largest = max(len(cohort.ranks) for cohort in self.mesh.cohorts)
        table = torch.zeros(largest, len(row), dtype=torch.float64)
        table[: len(rows)] = torch.tensor(rows, dtype=torch.float64)
        return self.mesh.leaders.start_all_gather(table)

    def _hear(
        self, sent: Future[Callable[[], Tensor] | None], own: Totals, announce: Announce
    ) -> Signals:
        arrival = sent.result()
        assert arrival
        tables = arrival()
        rows = tables.new_empty(self.mesh.world.size, tables.shape[2])
        for cohort, table in zip(self.mesh.cohorts, tables, strict=True):
            rows[cohort.ranks] = table[: len(cohort.ranks)]
        figures = slice(len(tally(own)), -len(Signals()))
        totals = combined(tables[:, 0, : figures.start].tolist(), list(own.metrics))
        announce(totals, rows[:, figures].tolist())
        return Signals(*rows[:, figures.stop :].any(0).tolist())


def tally(totals: Totals) -> list[float]:
    return [*(getattr(totals, name) for name in _FIELDS), *totals.metrics.values()]


def combined(tallies: Sequence[list[float]], metrics: list[str]) -> Totals:
    """Of the global batch, from each cohort's. The norm is the mean of theirs."""
    counts, targets, *columns = zip(*tallies, strict=True)
    loss, norm, *values = (
        sum(n * x for n, x in zip(counts, column, strict=True)) / max(1, sum(counts))
        for column in columns
    )
    named = dict(zip(metrics, values, strict=True))
    return Totals(loss, norm, int(sum(counts)), int(sum(targets)), Signals(), named)
