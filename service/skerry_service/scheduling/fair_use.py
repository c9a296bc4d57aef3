"""Owners' limits on devices, and their turns by what they have used."""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from skerry.cluster import ClusterInfo, Node
from skerry.faults import SpecError
from skerry.job import JobState
from skerry.plan import Plan
from skerry.spec import JobSpec
from skerry_service.planning import Shortage, idle
from skerry_service.scheduling.claims import Waiting
from skerry_service.scheduling.scaling import is_out_of_reach, scaled_up
from skerry_service.store import Job, Store

_RAISE = "ask an admin for a token with a higher --max-devices."
DEPTH = 32
BEHIND = f"It waits behind {DEPTH} or more of its owner's jobs of the same model and size."


def within_depth(store: Store) -> list[Job]:
    """The unfinished jobs, less the tail of each long sweep, whose jobs are told so once.

    Otherwise every start would plan the whole queue again, and tell each job its new place.
    """
    ahead: Counter[Hashable] = Counter()
    jobs = []
    for job in store.unfinished():
        if job.state == JobState.QUEUED and not (job.next_state or job.launching or job.attempt):
            size = *job.spec["resources"].values(), *job.spec["parallel"].values()
            ahead[kind := (job.owner, job.spec["model"]["name"], size)] += 1
            if ahead[kind] > DEPTH:
                if job.reason != BEHIND:
                    store.explain_wait(job.id, BEHIND)
                continue
        jobs.append(job)
    return jobs


def check_size(owner: str, limits: Mapping[str, int], spec: JobSpec, workers: int) -> None:
    """`workers` is the plan's count, which `auto` degrees can make larger than the spec's."""
    if workers > (most := limits.get(owner, workers)):
        raise SpecError.at(
            "resources.workers" if spec.resources.workers else "parallel",
            f"{workers} devices are over {owner}'s limit of {most}. Take fewer, or {_RAISE}",
        )


def take_turns(
    store: Store,
    claims: Sequence[Waiting],
    jobs: Mapping[str, Job],
    placed: Sequence[Job],
    info: ClusterInfo,
    refused: Collection[str],
) -> tuple[list[Waiting], dict[str, str]]:
    """The claims that go to the queue, and why each of the others is held back.

    A job counts at its full size while it is shrunk, so that it can always grow again. An owner's
    jobs keep their order, so that small ones never starve a large one, unless that could not run
    anyway: `refused` names those that the autoscaler cannot start nodes for.
    """
    use, limits = store.owners.use(), store.owners.limits()
    counted: Counter[str] = Counter()
    for job in placed:
        counted[job.owner] += job.spec["resources"]["workers"] or len(job.workers)
    allowed, held_back = [], {}
    turns = (replace(claim, used=use[jobs[claim.id].owner]) for claim in claims)
    for claim in sorted(turns, key=lambda claim: claim.turn):
        owner = jobs[claim.id].owner
        if claim.grows_to or owner not in limits:
            allowed.append(claim)
            continue
        most, workers = limits[owner], jobs[claim.id].spec["resources"]["workers"]
        if not workers and counted[owner] >= most:  # spares the planner
            held_back[claim.id] = (
                f"The job waits for {owner}'s other jobs, which take all that {owner} may hold."
            )
            continue
        if not workers:
            workers = _planned_size(claim, info, most)
            claim = replace(claim, place=partial(_place_on_at_most, workers, claim))
        limit = f"The job needs {workers} of the {most} devices that {owner} may hold"
        if workers > most:  # the limit or the cluster has changed since its submission
            held_back[claim.id] = f"{limit}. Make it smaller, or {_RAISE}"
            continue
        if counted[owner] < most and is_out_of_reach(info, refused, claim):
            allowed.append(claim)  # the queue tells it why
            continue
        counted[owner] += workers
        if counted[owner] > most:
            held_back[claim.id] = f"{limit}, and waits for {owner}'s other jobs."
        else:
            allowed.append(claim)
    return allowed, held_back


def _planned_size(claim: Waiting, info: ClusterInfo, most: int) -> int:
    """On the nodes that there are or, if that takes over `most`, with an autoscaler's too."""
    workers = 0
    for nodes in [info.nodes, scaled_up(info)] if info.node_groups else [info.nodes]:
        try:
            if (workers := len(claim.place(idle(nodes)).ranks)) <= most:
                break
        except Shortage as shortage:
            workers = shortage.workers
        except SpecError:  # the queue tells it why
            continue
    return workers


def _place_on_at_most(workers: int, claim: Waiting, nodes: list[Node]) -> Plan:
    """On smaller GPUs than it was counted for, a job would take more of them."""
    plan = claim.place(nodes)
    if len(plan.ranks) > workers:
        message = f"On the present nodes the job takes {len(plan.ranks)} devices, not {workers}."
        raise Shortage(f"{message} It waits for larger ones.", plan.device, workers, ever=False)
    return plan
