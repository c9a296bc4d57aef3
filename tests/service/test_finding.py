"""Finding jobs by owner, tag and words, a page at a time."""

import asyncio
import json

from skerry import Client
from skerry.access import TokenInfo
from skerry.job import JobState
from skerry_service.api.listed import page_json
from skerry_service.store.listing import Wanted
from tests.planning.cases import job
from tests.service.jobs import faults
from tests.service.records import CHIEF, step
from tests.service.test_listing import service_of
from tests.web.stage import Script, staged


def test_jobs_are_found_by_owner_tags_and_words(store):
    script = Script(store)
    first = script.queue("Llama warm up", tags=["lr", "50%"])
    second = script.queue("warm qwen", owner="ada", tags=["lr", "LR-2"])
    third = script.queue("other", owner="adam")

    def found(caller=CHIEF, search="", owner=None, tags=()):
        page = store.summaries.newest(caller, wanted := Wanted([], search, owner, tags), None, 9)
        whole = asyncio.run(page_json(service_of(store), caller, wanted, None, 9))
        labels = [(each["id"], each["tags"]) for each in json.loads(whole)["items"]]
        assert labels == [(each.id, each.tags) for each in page.items]
        return [each.id for each in page.items]

    assert found(search="up  llama") == found(search="warm 0%") == [first]
    assert found(search="ADA warm") == found(owner="ada") == [second]
    assert (found(search=third[-6:]), found(search=f"other {third[3:6]}")) == ([third], [])
    assert found(tags=["lr"]) == [second, first]
    assert found(tags=["lr", "50%"]) == [first]
    assert found(tags=["LR"]) == found(tags=["\0"]) == found(search="llama qwen") == []
    assert found(TokenInfo(name="ada"), tags=["lr"]) == [second]

    for job_id in first, third:
        script.stop(job_id)
        store.resume(job_id, job(tags="new"), "Again.")
    assert (found(tags=["lr"]), found(tags=["new"])) == ([second], [third, first])


def test_no_page_skips_a_job_as_jobs_come_and_go(store):
    script = Script(store)
    ids = [script.queue(resources={"priority": n % 2}) for n in range(6)]

    def page(cursor):
        return store.summaries.newest(CHIEF, Wanted(), cursor and int(cursor), 2)

    second, head = page(page(None).next), store.summaries.queue(CHIEF, None, 2)
    ids += [script.queue() for _ in range(3)]
    back = [page(second.previous)]
    while back[-1].previous:
        back.append(page(back[-1].previous))
    assert [each.offset for each in back] == [3, 1, 0]
    assert {each.id for one in back for each in one.items} == set(ids[4:])

    assert [each.id for each in head.items] == [ids[1], ids[3]]
    script.start(ids[1])
    script.stop(ids[3], JobState.CANCELLED)
    store.delete(ids[3])
    rest = store.summaries.queue(CHIEF, head.next, 2)
    assert [each.id for each in rest.items] == [ids[5], ids[0]]
    assert store.summaries.queue(CHIEF, rest.next, 9).offset == 2


def test_a_summary_has_the_last_held_out_loss_that_was_not_undone(store):
    script = Script(store)
    job_id = script.run()

    def eval_loss():
        return store.summaries.newest(CHIEF, Wanted(), None, 1).items[0].eval_loss

    assert eval_loss() is None
    for number in 1, 2:
        script.tell(job_id, step(number), {"type": "eval", "step": number, "loss": 5 - number})
    assert eval_loss() == 3
    script.tell(job_id, {"type": "recovery", "cause": "A rank died.", "from_step": 1})
    assert eval_loss() == 4


def test_an_unknown_or_repeated_filter_is_refused_and_every_page_takes_a_limit(tmp_path):
    with staged(tmp_path) as stage, Client(stage.url, stage.token) as client:
        job_id, _ = stage.queue(tags=["a", "b c"]), stage.queue(tags=["a"])
        assert [each.id for each in client.jobs(tag=["a", "b c"], owner="admin")] == [job_id]
        assert len(client.jobs(tag="a")) == 2

        get = stage.api.get
        assert faults(get("/jobs?tags=a&state=queued&state=paused")) == {
            "tags": "unknown parameter. Did you mean tag?",
            "state": "this parameter is given twice. Keep one.",
        }
        assert faults(get("/limits?x=1")) == {"x": "unknown parameter. This route takes none."}
        assert get(f"/jobs/{job_id}/series?metric=lr&metric=loss&first=1").is_success

        client.create_token("ada")
        first = get("/tokens?limit=1").json()
        second = get(f"/tokens?limit=1&cursor={first['next']}").json()
        assert [page["items"][0]["name"] for page in (first, second)] == ["ada", "admin"]
        assert second["next"] is None

        def missing(query):
            hashes = [digit * 64 for digit in "123"]
            page = stage.api.post(f"/files/missing{query}", json=hashes).json()
            return "".join(each[0] for each in page["items"]), page["next"]

        pages = [missing(query) for query in ("", "?limit=2", "?limit=2&cursor=2")]
        assert pages == [("123", None), ("12", "2"), ("3", None)]
