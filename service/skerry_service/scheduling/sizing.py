"""Planning a job that has run before, on a cluster that may have lost nodes since."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

from skerry.cluster import Node
from skerry.faults import SpecError
from skerry.plan import Plan
from skerry.rules.restarts import is_elastic
from skerry.spec import JobSpec
from skerry_service.planning import ModelShape, Shortage, Speeds, plan
from skerry_service.planning.workload import Change, with_change
from skerry_service.scheduling.claims import free_devices


def needs_speeds(spec: JobSpec) -> bool:
    """Whether the layout is open: some degrees, or which of data and pipeline crosses blocks.

    Any other job is laid out without a measurement, so it starts sooner and repeats exactly.
    """
    parallel = spec.parallel
    if "auto" in (parallel.tensor, parallel.pipeline, parallel.sequence, parallel.expert):
        return True
    has_copies = parallel.data != 1 and (
        parallel.data != "auto" or spec.resources.workers or parallel.expert != 1
    )
    return parallel.pipeline != 1 and bool(has_copies)


@dataclass(frozen=True)
class Planner:
    """All that a job's plan depends on, but for the nodes."""

    spec: JobSpec
    shape: ModelShape
    speeds: Speeds

    def place(self, nodes: list[Node]) -> Plan:
        return plan(self.spec, self.shape, nodes, self.speeds, not needs_speeds(self.spec))

    def place_again(
        self, nodes: list[Node], last: Plan, shrink: Literal["now", "if_too_large", "never"]
    ) -> Plan:
        """On the same kind of device as before. `shrink` says when fewer of them will do."""
        planner = self._with({"resources.device": last.device})
        try:
            return planner.place(nodes)
        except Shortage as error:
            shortage = error
        if shrink == "now" or (shrink == "if_too_large" and not shortage.ever):
            for workers in planner._smaller_sizes(nodes):
                try:
                    smaller = planner._with({"resources.workers": workers}).place(nodes)
                except Shortage:
                    continue
                except SpecError:  # out of memory, and fewer workers have less
                    break
                smaller.warnings.append(
                    f"The job goes on with {workers} of its {self.spec.resources.workers} workers, "
                    "since no more are to be had. It takes the others when they return."
                )
                return smaller
        raise shortage

    def _smaller_sizes(self, nodes: list[Node]) -> Iterator[int]:
        """The largest first. Only an `auto` data degree can give way."""
        spec = self.spec
        if is_elastic(spec) and spec.resources.workers:
            free, copy = free_devices(nodes, spec.resources.device), spec.least_workers()
            yield from range(min(free, spec.resources.workers - 1) // copy * copy, 0, -copy)

    def _with(self, change: Change) -> Self:
        return replace(self, spec=with_change(self.spec, change))
