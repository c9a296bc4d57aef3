"""When a job with an `auto` data degree goes on with fewer workers, and when it takes more."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from skerry.cluster import Check, Node
from skerry.faults import SpecError
from skerry.job import JobState
from skerry.messages.reports import SERVER_LEAVES
from skerry.plan import Plan
from skerry.rules.restarts import CUT_S
from skerry.spec import JobSpec
from skerry_service.cluster import Cluster, ClusterError
from skerry_service.planning import Shortage
from skerry_service.scheduling.attempts import HEAD_LOST
from skerry_service.scheduling.claims import Waiting
from skerry_service.scheduling.history import History
from skerry_service.scheduling.sizing import Planner
from skerry_service.scheduling.tasks import Tasks
from skerry_service.store import Job, Store
from skerry_service.store.turns import Precedence

REJOIN_S = 30.0
"""About how long nodes take to join again once their Ray has ended."""
STEADY_S, LONGEST_STEADY_S = 10.0, 1800.0
"""For how long a node must have answered before a job grows onto it."""
RECENT_S = 3600.0
"""A job that shrinks again within so long waits three times as long each time."""
VERDICT_S = 60.0
"""How long the result of a node's preflight stands."""


class _Verdict(NamedTuple):
    passed: bool
    time: float


class Resizing:
    """All that it keeps is found again after a restart, which only delays a job's growth."""

    def __init__(
        self, store: Store, cluster: Cluster, tasks: Tasks, clock: Callable[[], float]
    ) -> None:
        self._store, self._cluster, self._tasks, self._clock = store, cluster, tasks, clock
        self._since: dict[str, float] = {}
        """By node id, since when it has answered."""
        self._verdicts: dict[str, dict[str, _Verdict]] = {}
        """By job and node id."""

    def see(self, nodes: Sequence[Node], job_ids: Collection[str] = ()) -> None:
        """The nodes that answer, and the jobs that may want them."""
        self._since = {node.id: self._since.get(node.id, self._clock()) for node in nodes}
        self._verdicts = {id_: self._verdicts.get(id_, {}) for id_ in job_ids}

    def claim(self, job: Job, planner: Planner) -> Waiting | None:
        """What a waiting job asks of the queue, or a small one, if growing would pay."""
        steps = job.steps_left
        claim = Waiting(job.id, job.priority, job.number, steps, job.overtaken, planner.place)
        if not job.plan:
            return claim
        place = partial(planner.place_again, last=job.plan, shrink=self._shrink(job, job.plan))
        if job.supervisor:
            return self._claim_more(job, job.plan, replace(claim, place=place))
        unfit = self._unfit(job)

        def place_on_the_fit(nodes: list[Node]) -> Plan:
            if unfit:
                with suppress(Shortage, SpecError):  # the others may have been mended since
                    return place([node for node in nodes if node.id not in unfit])
            return place(nodes)

        return replace(claim, place=place_on_the_fit, precedence=self._precedence(job))

    def why_not_yet(self, job: Job, plan: Plan) -> str | None:
        """Of a job that could start with this plan."""
        if job.plan and len(plan.ranks) < len(job.plan.ranks) and (wait_s := self._wait_s(job)):
            return (
                f"It will go on with {len(plan.ranks)} of its {_wanted(job)} workers if the others "
                f"are not back {wait_s:,.0f} s after they were missed."
            )
        return None

    def grow(self, job: Job, spec: JobSpec, plan: Plan) -> bool:
        """Takes the next step toward a larger plan. Returns whether the job now saves for it."""
        assert job.plan and job.supervisor
        new, verdicts = _nodes(plan) - _nodes(job.plan), self._verdicts[job.id]
        if job.saving or new & self._unsteady(History.of(self._store, job)):
            return False
        if not new <= verdicts.keys():
            examine = partial(self._examine, job.id, spec, plan, new, verdicts)
            self._tasks.ensure("examine", job.id, examine)
            return False
        if new & self._unfit(job):  # news since the plan was made
            return False
        reason = f"It grows from {len(job.plan.ranks)} to {len(plan.ranks)} workers."
        self._store.grow(job.id, job.supervisor, reason)
        return True

    def _claim_more(self, job: Job, held: Plan, claim: Waiting) -> Waiting | None:
        """Devices are kept for the job only if it is about to take them."""
        history = History.of(self._store, job)
        if job.saving:
            least: int | None = len(held.ranks) + 1
        else:
            least = _least_that_pays(job, held, history) if job.state == JobState.RUNNING else None
            verdicts = self._verdicts[job.id]
            for node_id, verdict in verdicts.copy().items():
                if self._clock() - verdict.time > VERDICT_S:
                    del verdicts[node_id]
        if not least:
            return None
        shunned = (self._unfit(job) | self._unsteady(history, STEADY_S)) - _nodes(held)
        return replace(
            claim,
            place=lambda nodes: claim.place([node for node in nodes if node.id not in shunned]),
            precedence=Precedence.RESIZING,
            grows_to=least,
        )

    def _unsteady(self, history: History, in_s: float = 0) -> set[str]:
        """The nodes that will not have answered for long enough, so many seconds from now."""
        now, steady_s = self._clock(), STEADY_S
        if (shrinks := sum(now - when < RECENT_S for when in history.shrank)) > 1:
            steady_s = min(LONGEST_STEADY_S, max(STEADY_S, history.start_s) * 3 ** (shrinks - 1))
        return {node_id for node_id, since in self._since.items() if now - since < steady_s - in_s}

    def _unfit(self, job: Job) -> set[str]:
        verdicts = self._verdicts[job.id].copy()  # an examination may be adding to them
        return {node_id for node_id, verdict in verdicts.items() if not verdict.passed}

    def _examine(
        self, job_id: str, spec: JobSpec, plan: Plan, new: set[str], verdicts: dict[str, _Verdict]
    ) -> None:
        """A node that is back without its storage or its fabric must not stop a job that runs."""
        faults: list[Check] | None = None
        with suppress(ClusterError):
            faults = self._cluster.examine(spec, plan)
        if faults:
            details = " ".join(fault.detail for fault in faults)
            self._store.warn(job_id, f"The job cannot take a node that has returned. {details}")
        named = {address for fault in faults or () for address in fault.nodes}
        culprits = new & {rank.node_id for rank in plan.ranks if rank.node in named}
        verdicts |= dict.fromkeys(culprits or new, _Verdict(faults == [], self._clock()))

    def _precedence(self, job: Job) -> Precedence:
        if job.state != JobState.RECOVERING:
            return Precedence.QUEUED
        has_a_choice = not job.cause or self._wait_s(job) is not None
        return Precedence.RESIZING if has_a_choice else Precedence.RECOVERING

    def _shrink(self, job: Job, last: Plan) -> Literal["now", "if_too_large", "never"]:
        if job.supervisor:
            return "now"
        now = self._clock()
        rejoining = now - max(self._since.values(), default=now) < REJOIN_S
        # A supervisor can report a lost node before the server misses the head. Then only the
        # nodes' ids tell, which are all new under a new head.
        are_new = _nodes(last).isdisjoint(self._since)
        if rejoining and job.cause and (are_new or job.cause.cause in (HEAD_LOST, SERVER_LEAVES)):
            return "never"
        return "now" if job.state == JobState.RECOVERING else "if_too_large"

    def _wait_s(self, job: Job) -> float | None:
        """How long in all a job waits for nodes that it has lost, if it still does.

        To wait for as long as shrinking would cost loses at most twice what foresight would.
        """
        cause = job.cause
        if not (_wanted(job) and job.state == JobState.RECOVERING and cause and cause.lost_at):
            return None
        start_s = History.of(self._store, job).start_s
        if not cause.is_cut and start_s <= REJOIN_S:  # no dead node would be back in time
            return None
        # One start to shrink and one to grow. After a death the first is due anyway.
        wait_s = max(CUT_S, 2 * start_s) if cause.is_cut else start_s
        return wait_s if self._clock() < cause.lost_at.timestamp() + wait_s else None


def is_small(job: Job) -> bool:
    """Whether it trains on with fewer workers than it asked for, or saves in order to grow."""
    stays = job.supervised and job.next_state in (None, JobState.RECOVERING)
    return stays and job.plan is not None and len(job.plan.ranks) < _wanted(job)


def _wanted(job: Job) -> int:
    """The workers of a job that can run with fewer. 0 for any other."""
    is_elastic = job.spec["parallel"]["data"] == "auto"
    return (job.spec["resources"]["workers"] or 0) if is_elastic else 0


def _least_that_pays(job: Job, held: Plan, history: History) -> int | None:
    """The fewest workers that would save the job more time than a start takes, at best."""
    now, left_s = len(held.ranks), job.steps_left * history.step_s
    sizes = range(now + 1, _wanted(job) + 1)
    return next((size for size in sizes if left_s * (1 - now / size) > history.start_s), None)


def _nodes(plan: Plan) -> set[str]:
    return {rank.node_id for rank in plan.ranks}
