"""The page in Chromium. Each tab also checks that nothing is logged or asked of another origin."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect

from skerry.job import JobState
from skerry.messages.child import Line
from skerry.sdk.settings import find_settings
from skerry.sdk.sign_in import sign_in_link
from skerry.spec import JobSpec
from skerry_service.cluster.logs import logs_folder
from skerry_service.planning import plan
from skerry_worker.node.process.logs import LogWriter
from tests.planning import cases
from tests.service.jobs import ENDLESS
from tests.service.records import RUNNING, step
from tests.web.browser import Tab, card, chart
from tests.web.stage import noisy_steps


def says(page, title, text):
    expect(chart(page, title)).to_have_attribute("aria-label", re.compile(text))


def shows_state(page, state):
    expect(page.locator(".heading .badge")).to_have_text(state)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).press("Enter")


def downloaded(page, name):
    with page.expect_download() as download:
        press(page, name)
    return Path(download.value.path()).read_bytes()


def ask_again(page):
    """Spares a test the pause between polls. It is what a tab does when it is shown again."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def test_a_real_job_is_watched_paused_resumed_and_cancelled(browser, service, jobs):
    job_id = jobs.submit(ENDLESS, workers=2, network={"gpus_per_block": 1}, name="real")
    with Tab(browser, service) as tab:
        page = tab.sign_in()
        page.get_by_role("searchbox").fill(job_id)
        card(page, "Jobs").get_by_role("link", name="real").click()
        says(page, "Loss", "points from step 1 to")
        expect(card(page, "Ranks and networks")).to_contain_text("network Socket")

        os.kill(jobs.get(job_id)["workers"][1]["pid"], signal.SIGKILL)
        expect(card(page, "Timeline").locator(".track .recovery")).to_have_count(1)
        press(page, "Pause")
        shows_state(page, "paused")
        paused_at = jobs.get(job_id)["step"]
        says(page, "Loss", f"from step [0-9]+ to {paused_at:,},")
        expect(card(page, "Events")).to_contain_text(f"Saved step {paused_at:,}.")

        tab.may_be_refused = True
        press(page, "Resume")
        page.get_by_label("Changes").fill("optimizer.lr=1")
        press(page, "Resume job")
        expect(page.get_by_role("dialog")).to_contain_text("The changes are not JSON")
        page.get_by_label("Changes").fill('{"optimizer": {"lr": -1}}')
        press(page, "Resume job")
        expect(page.get_by_role("dialog")).to_contain_text("optimizer.lr")
        page.get_by_label("Changes").fill('{"optimizer": {"lr": 0.5e-4}}')
        press(page, "Resume job")
        says(page, "Loss", f"from step [0-9]+ to (?!{paused_at:,},)")
        press(page, "Cancel")
        press(page, "Cancel job")
        shows_state(page, "cancelled")
        job = jobs.get(job_id)
        assert (job["state"], job["spec"]["optimizer"]["lr"]) == ("cancelled", 0.5e-4)

        page.get_by_role("link", name="Downloads").click()
        assert len(downloaded(page, "CSV").splitlines()) == 1 + job["step"]
        assert b"brain.Event" in downloaded(page, "TensorBoard events")
        page.get_by_role("link", name="Cluster", exact=True).click()
        expect(page.locator("main")).to_contain_text("of 8 CPU slots free")
    assert len(tab.errors) == 1 and service.token not in service.log.read_text()


def test_a_mixtures_page_shows_its_experts_what_trains_and_its_routers(tab, stage):
    job_id = stage.queue("mixture")
    spec = cases.job({"expert": 2}, distopt={"shard_params": True})
    stage.store.start(job_id, plan(spec, cases.adapted(cases.SMALL_MIXTURE), cases.cluster([2])))
    stage.tell(job_id, RUNNING)
    page = tab.sign_in(f"jobs/{job_id}")
    for fact in ("8 experts (expert 2)", "sharded parameters", "parameters train"):
        expect(page.locator(".facts")).to_contain_text(fact)
    for number in (1, 2):
        stage.tell(job_id, step(number) | {"metrics": {"router_loss": 2, "expert_load": 1.5}})
        says(page, "Expert load", f"from step 1 to {number}")
    says(page, "Router loss", "from step 1 to 2")


def test_a_link_or_a_token_signs_in_and_the_address_keeps_neither(tab, stage):
    page, tab.may_be_refused = tab.page, True
    job_id = stage.run("not bo's", visibility="shared")
    link, _ = sign_in_link(find_settings(stage.url, stage.token), job_id)
    page.goto(link)
    expect(page.get_by_role("button", name="Pause")).to_be_enabled()
    assert page.url == f"{stage.url}/#/jobs/{job_id}"

    press(page, "Sign out")
    assert page.evaluate("localStorage.length") == 0
    page.goto(link)
    expect(page.get_by_role("alert")).to_contain_text("This link has been used")
    for token in "skt_é ", "skt_0":
        page.get_by_label("Token").fill(token)
        press(page, "Sign in")
        expect(page.get_by_role("alert")).to_have_text("The server does not know this token.")
    page.get_by_label("Token").fill(stage.store.tokens.create("bo", admin=False).token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Pause")).to_be_disabled()

    stage.store.tokens.revoke("bo")
    ask_again(page)
    expect(page.get_by_role("alert")).to_have_text("The server no longer takes this token.")


def test_an_owner_a_viewer_and_a_stranger_each_get_their_own_page(browser, stage):
    private = stage.run("ida's own", owner="ida")
    shared = stage.run("ida's gift", owner="ida", visibility="shared")
    stage.queue("ida's next", owner="ida", resources={"priority": 1000})
    for job_id in private, shared:
        stage.tell(job_id, step(1))
        log = LogWriter(logs_folder(stage.storage.uri, job_id), 1)
        log.add(0, Line(0, "a line"))
        log.flush()

    def opened(tab, name, jobs, **rights):
        page = tab.sign_in("?search=ida's", stage.store.tokens.create(name, **rights).token)
        expect(card(page, "Jobs").locator("tbody tr")).to_have_count(jobs)
        expect(card(page, "Queue")).to_contain_text("ida's next" if jobs > 1 else "No job")
        tab.visit(f"jobs/{shared}/logs")
        expect(page.get_by_role("log")).to_contain_text("a line")
        expect(page.get_by_role("button", name="Pause")).to_be_enabled(enabled=name == "ida")
        tab.visit(f"jobs/{private}/logs")
        return page

    with Tab(browser, stage) as tab:
        page = opened(tab, "ida", 3)
        expect(page.get_by_role("heading", name="ida's own")).to_be_visible()
        expect(page.get_by_role("log")).to_contain_text("a line")
    with Tab(browser, stage) as tab:  # which also finds that no request is refused
        page = opened(tab, "eye", 3, viewer=True)
        expect(page.locator("main")).to_contain_text("A viewer reads no logs")
        page.get_by_role("link", name="Downloads").click()
        assert len(downloaded(page, "CSV").splitlines()) == 2
        expect(card(page, "Model and traces")).to_have_count(0)
        page.get_by_role("link", name="Overview").click()
        says(page, "Loss", "1 point")
    with Tab(browser, stage) as tab:
        tab.may_be_refused = True
        page = opened(tab, "stranger", 1)
        expect(page.get_by_role("alert")).to_contain_text("There is no job")
        tab.visit(f"compare?jobs={shared},{private}")
        says(page, "Loss", "ida's gift: 1 point")
        expect(page.locator("main")).not_to_contain_text("ida's own")


def test_users_text_stays_text(tab, stage):
    def markup(kind):
        return f'<img src="x" onerror="alert(1)"><b>{kind}</b>'

    def holds(*kinds):
        for kind in kinds:
            expect(page.locator("main")).to_contain_text(markup(kind))
        assert page.locator("main img").count() == 0

    stage.queue(markup("name"), markup("reason"), resources={"priority": 99})
    model = {"config": {"model_type": "llama", markup("key"): markup("value")}}
    job_id, plain = stage.run(markup("name"), model=model), stage.run()
    recovery = {"type": "recovery", "cause": markup("cause"), "from_step": 1}
    stage.tell(job_id, step(1), {"type": "warning", "message": markup("warning")}, recovery)
    stage.stop(job_id, JobState.FAILED, markup("failure"))
    log = LogWriter(logs_folder(stage.storage.uri, job_id), 1)
    log.add(0, Line(0, markup("log")))
    log.flush()

    page = tab.sign_in()
    holds("name", "reason", "failure")
    tab.visit(f"jobs/{job_id}")
    holds("name", "warning", "cause", "failure")
    tab.visit(f"jobs/{job_id}/logs")
    holds("log")
    tab.visit(f"jobs/{job_id}/spec")
    holds("key", "value")
    spec = json.loads(downloaded(page, "Download as JSON"))
    assert JobSpec.parse(spec).model.config == model["config"]
    tab.visit(f"compare?jobs={job_id},{plain}")
    holds("name", "key", "value")
    chart(page, "Loss").press("End")
    expect(page.locator(".tip")).to_contain_text(markup("name"))


def test_the_charts_follow_a_recovery_an_outage_and_a_resume(tab, stage):
    job_id = stage.run()
    page = tab.sign_in(f"jobs/{job_id}")
    expect(chart(page, "Loss")).to_have_text("Nothing yet.")
    stage.tell(job_id, step(1), step(2), step(3, loss=50), {"type": "eval", "step": 3, "loss": 7})
    says(page, "Loss", "train: 3 points from step 1 to 3, highest 50. eval: 1 point")
    stage.tell(job_id, {"type": "recovery", "cause": "Gone.", "from_step": 2}, step(3, 2, loss=2))
    says(page, "Loss", r"train: 3 points from step 1 to 3, highest 2\.$")

    tab.may_be_refused, overviews = True, len(tab.asked("/overview"))
    seq = stage.store.get(job_id).last_seq
    stage.hang_up()
    expect(page.locator("#outage")).to_be_visible()
    stage.tell(job_id, step(4, loss=None), step(5, loss=3))
    stage.stop(job_id, JobState.PAUSED)
    stage.listen()
    says(page, "Loss", "5 points from step 1 to 5, highest 3")
    shows_state(page, "paused")
    expect(page.locator("#outage")).to_be_hidden()
    assert str(seq) in [each.headers["last-event-id"] for each in tab.asked("/events")[-2:]]
    assert len(tab.asked("/overview")) == overviews

    stage.store.resume(job_id, JobSpec.parse(stage.store.get(job_id).spec), "Resumed elsewhere.")
    stage.tell(stage.start(job_id), step(6))
    says(page, "Loss", "6 points")
    shows_state(page, "running")


def test_a_long_job_takes_few_points_and_keeps_its_spike(tab, stage):
    job_id, steps = stage.run(), 100_000
    events = list(noisy_steps(1, steps))
    events[7776]["loss"] = 99
    stage.tell(job_id, *events)
    page = tab.sign_in(f"jobs/{job_id}")
    says(page, "Loss", rf"train: \d\d\d points from step \d+ to {steps:,}, highest 99\.")
    stage.tell(job_id, step(steps + 1, loss=100))
    says(page, "Loss", rf"train: \d\d\d points from step \d+ to {steps + 1:,}, highest 100\.")
    [overview], [stream] = tab.asked("/overview"), tab.asked("/events")
    assert len(overview.response().body()) < 400_000 and not tab.asked("/metrics")
    assert int(stream.headers["last-event-id"]) > steps

    area = chart(page, "Loss").locator(".u-over").bounding_box()
    for share, act in (7500 / steps, page.mouse.down), (8500 / steps, page.mouse.up):
        page.mouse.move(area["x"] + share * area["width"], area["y"] + 50, steps=2)
        act()
    says(page, "Loss", r"from step 7,\d+ to 8,\d+, highest 99\.")
    assert re.search(r"\?first=7\d+&last=8\d+$", page.url)

    tab.visit(f"jobs/{job_id}?first=7776&last=7777&smooth=0.5&log=1")
    chart(page, "Loss").press("End")
    expect(chart(page, "Loss")).to_contain_text(
        f"{(events[7775]['loss'] / 2 + 99) / 1.5:.4g}raw 99"
    )
    page.keyboard.press("Escape")
    says(page, "Loss", f"to {steps + 1:,},")


def test_the_page_adds_live_steps_to_buckets_as_the_server_would(tab, stage, api):
    job_id, events = stage.run(), list(noisy_steps(1, 32))
    route = f"/v1/jobs/{job_id}/series?points=4&metric=loss"
    stage.tell(job_id, *events[:19])
    before = api.get(route).json()["steps"]
    stage.tell(job_id, *events[19:])
    after = api.get(route).json()["steps"]
    tab.visit("")
    script = """async ([thinned, events]) => {
        const buckets = new (await import("./static/js/charts/buckets.js")).Buckets(thinned);
        events.forEach((event) => buckets.add(event));
        return buckets;
    }"""
    found = tab.page.evaluate(script, [before, events[19:]])
    assert (found["step"], found["count"]) == (after["step"], after["count"])
    for name, values in after["columns"]["loss"].items():
        assert found["columns"]["loss"][name] == pytest.approx(values, rel=1e-5)


def test_a_models_files_are_downloaded_unless_they_are_too_large(tab, stage):
    job_id = stage.run()
    page = tab.sign_in(f"jobs/{job_id}/files")
    expect(card(page, "Model and traces")).to_contain_text("once the job has succeeded")
    folder = Path(stage.storage.uri, "jobs", job_id, "model")
    folder.mkdir(parents=True)
    (folder / "a #1?.json").write_text("{}")
    with (folder / "model.safetensors").open("wb") as sparse:
        sparse.truncate(3 * 10**9)
    stage.stop(job_id, JobState.SUCCEEDED)
    assert downloaded(page, "Download") == b"{}"
    expect(page.get_by_role("row", name="model.safetensors")).to_contain_text("3 GBToo large")


def test_jobs_are_filtered_paged_and_compared_on_a_narrow_screen(tab, stage):
    def fits():
        assert page.evaluate("document.documentElement.scrollWidth") == 380

    ids = [stage.queue(f"sweep-{n}", optimizer={"lr": (n + 1) / 100}) for n in range(27)]
    for job_id, length in (ids[0], 2), (ids[26], 3):
        stage.tell(
            stage.start(job_id), *(step(n + 1) | {"cross_block_bytes": 0} for n in range(length))
        )
    tab.page.set_viewport_size({"width": 380, "height": 800})
    page = tab.sign_in("?search=sweep-")
    expect(page.get_by_role("link", name="Block b0")).to_contain_text("11 of 16 GPUs free")
    page.get_by_label("Compare sweep-26").press("Space")
    expect(page.get_by_label("Compare sweep-26")).to_be_focused()
    fits()
    press(page, "Older")
    expect(card(page, "Jobs")).to_contain_text("27 of 27 jobs")
    page.get_by_label("State").select_option("active")
    expect(card(page, "Jobs").locator("tbody tr")).to_have_count(2)
    page.get_by_label("Compare sweep-0").check()
    page.get_by_role("link", name="Compare 2").click()

    says(page, "Loss", "sweep-26: 3 points .* sweep-0: 2 points")
    expect(card(page, "Where the specs differ").locator("td")).to_have_text(
        ["optimizer.lr", "0.27", "0.01"]
    )
    page.get_by_label("Metric").select_option("Step time")
    says(page, "Step time", "highest 1 s")
    page.get_by_label("Log scale").check()
    page.get_by_label("Metric").select_option("Bytes across blocks")
    expect(chart(page, "Bytes across blocks")).to_have_text("A log scale cannot show zero.")
    assert not tab.asked("/events")
    fits()

    page.get_by_role("link", name="sweep-0", exact=True).click()
    expect(page.get_by_role("link", name="Ray dashboard")).to_have_attribute(
        "href", "https://ray.example/#/jobs"
    )
    fits()
    page.get_by_label("Theme").select_option("Dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 20, 27)")
    tab.may_be_refused = True
    tab.visit("jobs/job-0")
    expect(page.get_by_role("alert")).to_contain_text("There is no job 'job-0'")


@pytest.mark.parametrize("blocks", [[[2], [2]], [[1]] * 4])
def test_the_map_shows_four_ranks_without_scrolling(tab, stage, blocks):
    page = tab.sign_in(f"jobs/{stage.start(stage.queue(), blocks)}")
    assert page.locator(".map").evaluate("(map) => map.scrollWidth <= map.clientWidth")


def test_logs_are_followed_by_rank_and_a_hidden_tab_holds_no_stream(tab, stage):
    job_id = stage.run()
    log = LogWriter(logs_folder(stage.storage.uri, job_id), 1)
    for number in range(2100):
        log.add(int(number == 7), Line(0, f"\x1b[1mline {number}"))
    log.flush()
    page = tab.sign_in(f"jobs/{job_id}/logs")
    expect(card(page, "Logs")).to_contain_text("The last 2,000 of 2,100 lines.")
    assert len(downloaded(page, "Download").splitlines()) == 2100
    page.get_by_label("Rank").select_option("1")
    lines = page.get_by_role("log").locator(".line > :last-child")
    expect(lines).to_have_text(["line 7"])

    def set_hidden(hidden):
        page.evaluate(
            f"Object.defineProperty(document, 'hidden', {{value: {hidden}, writable: 1}})"
        )
        ask_again(page)

    with page.expect_event("requestfailed", lambda request: request.url.endswith("/events")):
        set_hidden("true")
    log.add(1, Line(0, "later"))
    log.flush()
    stage.stop(job_id)
    set_hidden("false")
    expect(lines).to_have_text(["line 7", "later"])
    shows_state(page, "cancelled")
