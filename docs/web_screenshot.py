"""Makes web.png again from a real run: python -m docs.web_screenshot

Four CPU workers in two blocks learn the manual's text, and one of them is killed on the way.
"""

import io
import os
import signal
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

from skerry import Client, JobSpec
from tests.service.process import ServerProcess, eventually
from tests.web.browser import Tab, card, chromium

DOCS = Path(__file__).resolve().parent
SETTINGS = [
    "name=tiny-llama",
    "data.eval=0.01",
    "train.steps=500",
    "train.eval_every=50",
    "optimizer.warmup_steps=20",
    "checkpoint.every=75",
    "resources.workers=4",
    "network.gpus_per_block=2",
]
KILL_AT, SHOW_AT = 180, 410


def run(client):
    spec = JobSpec.from_file(DOCS.parent / "examples/tiny.yaml", SETTINGS).model_dump(mode="json")
    spec["data"]["train"] = [str(page) for page in sorted(DOCS.glob("*.md"))]
    job = client.submit(spec)
    eventually(lambda: job.refresh().step >= KILL_AT or job.finished_at, timeout=600)
    assert job.state == "running", job.reason
    os.kill(job.workers[2].pid, signal.SIGKILL)
    return job


def screenshot(browser, server, job):
    with Tab(browser, server, device_scale_factor=1.5) as tab:
        page = tab.sign_in(f"jobs/{job.id}")
        page.set_viewport_size({"width": 1360, "height": 1200})
        eventually(lambda: job.refresh().step >= SHOW_AT, timeout=600)
        expect(page.locator(".track .recovery")).to_be_visible()
        last = card(page, "Timeline").bounding_box()
        clip = {"x": 0, "y": 0, "width": 1360, "height": last["y"] + last["height"] + 11}
        return page.screenshot(clip=clip)


def main():
    with (
        tempfile.TemporaryDirectory() as home,
        ServerProcess(Path(home), "--slots", "4") as server,
        Client(server.url, server.token) as client,
        chromium() as browser,
    ):
        job = run(client)
        picture = Image.open(io.BytesIO(screenshot(browser, server, job)))
        job.cancel()
    picture.convert("RGB").quantize(256, dither=Image.Dither.NONE).save(
        DOCS / "web.png", optimize=True
    )


if __name__ == "__main__":
    main()
