"""Owners' limits on devices, and their turns in the queue."""

from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import zip_longest
from types import SimpleNamespace

import pytest

from skerry.cluster import ClusterInfo
from skerry.faults import SpecError
from skerry.job import JobState
from skerry_service.admission import Admission
from skerry_service.planning import Speeds
from skerry_service.scheduling import fair_use
from skerry_service.scheduling.preparation import PREPARING
from skerry_service.scheduling.scaling import node_groups
from skerry_service.store import Store
from skerry_service.store.owners import HALF_LIFE_S
from tests.planning.cases import SMOL, cluster, job
from tests.service.jobs import faults
from tests.service.pretend import reach, scheduling
from tests.service.process import eventually
from tests.service.records import CHIEF
from tests.web.stage import Script


def queue(store, owner, workers=1, priority=0):
    spec = job(workers=workers, resources={"priority": priority})
    return store.create(spec, PREPARING, owner=owner).id


def cancel(store, scheduler, job_id):
    store.head_for(job_id, JobState.CANCELLED)
    scheduler.wake()
    reach(store, job_id, "cancelled")


def says(store, job_id, words):
    eventually(lambda: words in (store.get(job_id).reason or ""))


def test_use_is_devices_by_time_halves_in_a_week_and_outlasts_the_job(store):
    script, now = Script(store), datetime.now(UTC)
    job_id = script.run(owner="ada")
    assert store.owners.use(now + timedelta(seconds=100))["ada"] == pytest.approx(400, rel=0.05)
    script.tell(job_id, {"type": "state", "state": "recovering", "time": now + timedelta(hours=1)})
    script.stop(job_id)
    store.delete(job_id)
    later = [store.owners.use(now + timedelta(seconds=s))["ada"] for s in (0, HALF_LIFE_S)]
    assert later == pytest.approx([4 * 3600, 2 * 3600], rel=0.01)


def test_among_equal_priorities_the_owner_who_has_used_less_goes_first(store, ray):
    first = queue(store, "ada", workers=2)
    with scheduling(store, ray) as scheduler:
        reach(store, first, "running")
        low, more, new = queue(store, "cy", 2, -1), queue(store, "ada", 2), queue(store, "bo", 2)
        scheduler.wake()
        for place, job_id in enumerate([new, more, low], 1):
            says(store, job_id, f"Place {place} ")
        head = store.summaries.queue(CHIEF, None, 1)
        rest = store.summaries.queue(CHIEF, head.next, 9)
        assert [each.id for each in head.items + rest.items] == [new, more, low]
        cancel(store, scheduler, first)
        reach(store, new, "running")


def test_a_limit_holds_an_owners_jobs_in_order_and_holds_up_nobody_else(store, ray):
    ray.slots = 4
    store.tokens.create("ada", max_devices=2)
    store.tokens.revoke("ada")  # her jobs go on, and so does her limit
    first = queue(store, "ada")
    with scheduling(store, ray) as scheduler:
        reach(store, first, "running")
        too_large, large = queue(store, "ada", 3), queue(store, "ada", 2, priority=1)
        scheduler.wake()
        says(store, large, "2 of the 2 devices that ada may hold, and waits")
        small, other = queue(store, "ada"), queue(store, "bo", 2)
        scheduler.wake()
        reach(store, other, "running")
        says(store, small, "waits for ada's other jobs")
        says(store, too_large, "Make it smaller")
        assert not ray.asked
        cancel(store, scheduler, first)
        reach(store, large, "running")
        assert (store.get(small).state, store.get(other).attempt) == ("queued", 1)
        store.tokens.create("ada")
        cancel(store, scheduler, other)
        reach(store, small, "running")


def test_a_job_larger_than_the_cluster_takes_none_of_its_owners_limit(store, ray):
    ray.slots, ray.autoscaling = 3, False
    store.tokens.create("ada", max_devices=4)
    huge, small = queue(store, "ada", 4), queue(store, "ada", 2)
    with scheduling(store, ray) as scheduler:
        reach(store, small, "running")
        ray.slots = 8
        scheduler.wake()
        says(store, huge, "waits for ada's other jobs")


def test_a_job_with_auto_degrees_counts_as_many_devices_as_its_plan_takes(store, ray):
    ray.info = lambda: ClusterInfo(blocks=[], nodes=cluster([8], gpu_gib=4))
    ray.probe = lambda spec, job_id: SMOL  # whose state is more than one GPU holds
    ray.speeds = lambda device: Speeds()
    store.tokens.create("ada", max_devices=1)
    store.tokens.create("bo", max_devices=3)
    large, first = (store.create(job("auto"), PREPARING, owner=name).id for name in ("ada", "bo"))
    with scheduling(store, ray) as scheduler:
        reach(store, first, "running")
        second = store.create(job("auto"), PREPARING, owner="bo").id
        scheduler.wake()
        says(store, large, "needs 2 of the 1 devices that ada may hold. Make it smaller")
        says(store, second, "needs 2 of the 3 devices that bo may hold, and waits")
        assert ray.held == {first: 2}


def test_a_job_that_keeps_its_limit_only_on_larger_gpus_asks_the_autoscaler_for_one(store, ray):
    groups = node_groups(["new=1x1xH100"])
    small = cluster([8], gpu_gib=4)
    ray.info = lambda: ClusterInfo(blocks=[], nodes=small, autoscaling=True, node_groups=groups)
    ray.probe, ray.speeds = lambda spec, job_id: SMOL, lambda device: Speeds()
    store.tokens.create("ada", max_devices=1)
    first, second = (store.create(job("auto"), PREPARING, owner="ada").id for _ in range(2))
    with scheduling(store, ray):
        says(store, first, "takes 2 devices, not 1. It waits for larger ones")
        says(store, second, "take all that ada may hold")
        eventually(lambda: ray.asked == 1)
        assert not ray.held


def test_admission_refuses_by_the_plans_size(ray):
    ray.info = lambda: ClusterInfo(blocks=[], nodes=cluster([8], gpu_gib=4))
    ray.probe, ray.pin = lambda spec: SMOL, lambda spec: spec
    admission = Admission(ray, SimpleNamespace(check=lambda document: ([], set())))
    with pytest.raises(SpecError, match="parallel: 2 devices are over ada's limit of 1"):
        admission.admit(job("auto"), partial(fair_use.check_size, "ada", {"ada": 1}))


def test_the_tail_of_a_sweep_waits_its_turn_and_holds_up_no_other_size(store, ray, monkeypatch):
    monkeypatch.setattr(fair_use, "DEPTH", 2)
    ray.slots, sweep = 3, [queue(store, "ada", 2)]
    with scheduling(store, ray) as scheduler:
        reach(store, sweep[0], "running")  # whichever is prepared first may start first
        sweep += [queue(store, "ada", 2) for _ in range(5)]
        reach(store, queue(store, "ada"), "running")
        for job_id, following in zip_longest(sweep, sweep[1:]):
            reach(store, job_id, "running")
            if following:
                says(store, following, "Place 1 ")
            if job_id == sweep[2]:  # two starts have cost the last job no event
                assert store.get(sweep[-1]).last_seq == 2
            cancel(store, scheduler, job_id)


def test_a_limit_is_there_after_a_restart(store):
    secret = store.tokens.create("ada", max_devices=3).token
    with store.reading() as session:
        assert Store(session.get_bind()).tokens.holder(secret).max_devices == 3


def test_a_job_over_its_owners_limit_is_refused_at_submit_and_at_a_resume(jobs, user):
    ada = user("ada", max_devices=64)
    refused = faults(jobs.api.post("/jobs", json=jobs.spec(workers=65), headers=ada))
    assert "65 devices are over ada's limit of 64" in refused["resources.workers"]
    made = jobs.api.post("/jobs", json=jobs.spec(workers=64), headers=ada).raise_for_status()
    path = f"/jobs/{made.json()['id']}"
    jobs.api.post(f"{path}/cancel").raise_for_status()
    larger = {"resources": {"workers": None}, "parallel": {"data": 64, "pipeline": 2}}
    assert set(faults(jobs.api.post(f"{path}/resume", json=larger))) == {"parallel"}
