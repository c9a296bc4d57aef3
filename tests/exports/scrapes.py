"""Reading a scrape, and Prometheus's own programs."""

import shutil
import subprocess
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.service.process import missing
from tests.service.records import reports

DEPLOY = Path(__file__).parents[2] / "deploy"


class Scrape:
    def __init__(self, content):
        self.text = content.decode()
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def matching(self, metric, /, **labels):
        named = (sample for sample in self.samples if sample.name == f"skerry_{metric}")
        return [sample for sample in named if labels.items() <= sample.labels.items()]

    def __call__(self, metric, /, **labels):
        """The value of the one series with these labels, or None."""
        [value] = [sample.value for sample in self.matching(metric, **labels)] or [None]
        return value


def scrape_of(server):
    return Scrape(server.api.get(f"{server.url}/metrics").raise_for_status().content)


def program(name):
    return shutil.which(name) or missing(f"{name} is not installed: apt-get install prometheus")


def promtool(*arguments, text=""):
    command = [program("promtool"), *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def tell(store, job_id, *events):
    """As the job's supervisor would."""
    job = store.get(job_id)
    store.relay(job_id, job.supervisor, reports(enumerate(events, job.relayed + 1)))
