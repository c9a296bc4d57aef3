"""Follows a page as its reader would, on the session's service and with jobs cut short."""

import re
import shlex
import shutil
import subprocess
import sys

from skerry import JobSpec
from skerry.cli import main
from tests.docs import shell
from tests.docs.pages import PAGES
from tests.service.process import missing

PRELUDE = f"""
set -euo pipefail
curl() {{ command curl --fail-with-body "$@"; }}
skerry() {{ {shlex.quote(sys.executable)} -m skerry "$@"; }}
"""


class Reader:
    def __init__(self, folder, service, client, finished_job, model):
        self.folder, self._service, self._client = folder, service, client
        self._finished_job, self._own_job = finished_job, None
        self._prelude, self._names = PRELUDE, {}
        self.changes = {
            r"HuggingFaceTB/SmolLM2-135M(-Instruct)?": str(model),
            r'(steps"?): \d{1,3}\b': r"\1: 2",  # a longer job is only planned, or is stopped
            r"epochs: \d+": "epochs: 0.1",
            r"(?s)(# job\.yaml.*)\{data: 2\}": r"\1{data: 1}",
        }
        """What makes a job small, with no download."""

    def follow(self, page, examples, *, trains):
        """Unless it `trains`, a job that a command would wait for is only planned and previewed."""
        self._trains = trains
        for block in (*PAGES["README.md"].blocks, *page.blocks):
            if block.file:
                (self.folder / block.file).write_text(self._localized(block.text))
        for block in examples:
            text = self._localized(block.text)
            if block.language == "python":
                exec(compile(text, str(block), "exec"), self._names)
                assert "download(" not in text or (self.folder / "model/config.json").exists()
            else:
                self._shell(text)

    def _localized(self, text):
        for old, new in self.changes.items():
            text = re.sub(old, new, text)
        text = text.replace(shell.LOCAL, self._service.url)
        return text.replace("~/.skerry", str(self._service.home))

    def _shell(self, text):
        if not self._own_job and re.search(r"(pause|cancel|rm) JOB|JOB/(pause|cancel)", text):
            waiting = JobSpec.from_file("job.yaml", ["parallel.data=64"])
            self._own_job = None if "submit" in text else self._client.submit(waiting)
        commands = list(shell.commands(text))
        if ">" in text or any(words[0] != "skerry" for words in commands):
            self._bash(text)
        else:  # in this process, which saves each command its imports
            for _, command, *arguments in commands:
                self._skerry(command, *arguments)

    def _bash(self, text):
        if not shutil.which("curl"):
            missing("curl is not installed")
        script = self._prelude + self._with_job(text)
        done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr
        self._prelude += "".join(re.findall(r"(?m)^\w+\(\) \{.*\}\n", text))

    def _skerry(self, command, *arguments):
        waits = command == "run" or (command == "submit" and "--watch" in arguments)
        if waits and not self._trains:
            self._skerry("plan", arguments[0])
            self._skerry("data", arguments[0])
        elif command == "run":  # the same job, without a service of its own
            output = arguments[(at := arguments.index("--output")) + 1]
            self._skerry("submit", *arguments[:at], *arguments[at + 2 :], "--watch")
            self._skerry("download", "JOB", "--output", output)
            assert (self.folder / output / "config.json").exists()
        elif command not in shell.OWN_SERVICE:
            try:
                main([command, *map(self._with_job, arguments)])
            except SystemExit as end:
                assert not end.code, (command, *arguments)
            if command == "submit":
                (self._own_job,) = self._client.jobs(limit=1)

    def _with_job(self, text):
        return re.sub(r"\bJOB\b", (self._own_job or self._finished_job).id, text)
