"""The web page on a long job: the time to its first chart, and what a live update costs.

python -m benchmarks.page [--steps 100000] [--rounds 5]

Headless Chromium loads the page from the real API on SQLite, with an empty browser cache each
round. The steps are made up. A cold server has yet to read the job's events; a warm one has them.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from playwright.sync_api import expect

from skerry_service.store.series import Series
from tests.web.browser import Tab, chart, chromium
from tests.web.stage import noisy_steps, staged

UPDATES = 20
NOTE_FIRST_CHART = """
window.firstChart = new Promise((resolve) => {
  const painted = () => requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
  new MutationObserver((_, observer) => {
    if (!document.querySelector("canvas")) return;
    observer.disconnect();
    painted();
  }).observe(document, { childList: true, subtree: true });
});
"""


def first_chart(browser, stage, job_id):
    """Seconds from the navigation's start to the frame that shows the charts, and bytes of data."""
    with Tab(browser, stage) as tab:
        tab.page.add_init_script(NOTE_FIRST_CHART)
        seconds = tab.sign_in(f"jobs/{job_id}").evaluate("window.firstChart") / 1000
        return seconds, len(tab.asked("/overview")[0].response().body())


def live_update(browser, stage, job_id, done):
    """Seconds of the page's main thread for one new step, with every chart drawn again."""
    with Tab(browser, stage) as tab:
        loss = chart(tab.sign_in(f"jobs/{job_id}"), "Loss")
        expect(loss).to_be_visible()
        session = tab.context.new_cdp_session(tab.page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def busy():
            metrics = session.send("Performance.getMetrics")["metrics"]
            return next(each["value"] for each in metrics if each["name"] == "TaskDuration")

        costs = []
        for event in noisy_steps(done + 1, done + UPDATES):
            before = busy()
            stage.tell(job_id, event)
            tab.page.wait_for_timeout(1000)
            costs.append(busy() - before)
            assert f"to {event['step']:,}," in loss.get_attribute("aria-label")
        return median(costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        staged(Path(folder)) as stage,
        chromium() as browser,
    ):
        job_id = stage.run()
        stage.tell(job_id, *noisy_steps(1, options.steps))
        first_chart(browser, stage, job_id)  # Chromium is slow to open its first page
        cold, warm = [], []
        for _ in range(options.rounds):
            stage.store.series = Series(stage.store.reading)
            cold.append(first_chart(browser, stage, job_id)[0])
            seconds, size = first_chart(browser, stage, job_id)
            warm.append(seconds)
        print(f"First chart of {options.steps:,} steps, from {size / 1000:.0f} kB of data:")
        print(f"  cold server {median(cold):.2f} s, warm server {median(warm):.2f} s")
        print(f"A live update: {1000 * live_update(browser, stage, job_id, options.steps):.0f} ms")


if __name__ == "__main__":
    main()
