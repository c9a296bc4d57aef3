"""`skerry node` in a process of its own. Start it only inside a rig."""

import os
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.service.process import alive, eventually


def plain_environment(folder):
    """A user's, with Ray's token in a file and none of the settings that keep the rigs quiet."""
    token = folder / "ray-token"
    token.write_text("5a" * 32 + "\n")
    return {"PATH": os.environ["PATH"], "HOME": str(folder), "RAY_AUTH_TOKEN_PATH": str(token)}


class NodeProcess:
    def __init__(self, rig, folder, options, *, host=None, **variables):
        self.log = folder / f"node-{os.urandom(4).hex()}.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                rig.command(sys.executable, "-m", "skerry", "node", *options.split(), host=host),
                env=plain_environment(folder) | variables,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self._seen = set()

    @property
    def output(self):
        return " ".join(self.log.read_text().split())

    def says(self, words):
        def said():
            assert self.process.poll() is None, self.output
            return words in self.output

        eventually(said)
        return self

    @property
    def logs(self):
        return self.says("logs are in /").output.split("logs are in ")[1].split()[0]

    def descendants(self):
        """The live ones among all that it has been seen to start."""
        if self.process.poll() is None:
            self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return [process for process in self._seen if alive(process)]

    def child(self, name):
        children = psutil.Process(self.process.pid).children()
        return next(process for process in children if process.name() == name)

    def stop(self):
        self.descendants()
        self.process.terminate()
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            self.process.kill()
            for process in self.descendants():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
