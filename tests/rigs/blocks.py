"""The rigs, from Python. For tests and benchmarks:

    with two_blocks(rate="50mbit") as rig, rig.inside():
        ...  # run `skerry serve --ray-address {rig.address}` and its clients as on any machine
        rig.uplink_bytes()

A shell needs none of this: `tests/rigs/two-blocks tests/rigs/ray-on-blocks COMMAND`.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

from skerry_service.cluster.head import CALM

RIGS = Path(__file__).parent
HOSTS = {"a0": "10.0.0.10", "a1": "10.0.0.11", "b0": "10.0.0.20", "b1": "10.0.0.21"}
CLONE_NEWNET = 0x40000000
LEAN = {"LEAN": 1, "RAY_enable_metrics_collection": 0, "RAY_prestart_worker_first_driver": 0}

# The rig lasts until this reads the end of its input, so also if the caller is killed.
HOLDER = """
import json, os, sys
print(json.dumps([os.getpid(), {k: v for k, v in os.environ.items() if k.startswith("RAY_")}]))
sys.stdin.read()
"""

HELD = """
import ray
from ray._private import state

ray.init(logging_level="error", log_to_driver=False)
for actor in state.actors().values():
    if actor["State"] != "DEAD" and actor["ActorClassName"] != "Agent":
        print("actor", actor["ActorClassName"], actor["Name"])
for group in ray.util.placement_group_table().values():
    if group["state"] != "REMOVED":
        print("placement group", group["name"])
"""


class Rig:
    def __init__(self, pid, environment):
        self.pid = pid
        self.environment = environment
        self.address = environment.get("RAY_ADDRESS")

    @contextmanager
    def inside(self):
        """Puts this thread, and what it starts, on the rig's network, with Ray's token."""
        with (
            Path("/proc/thread-self/ns/net").open() as outer,
            Path(f"/proc/{self.pid}/ns/net").open() as inner,
            mock.patch.dict(os.environ, self.environment),
        ):
            _enter(inner)
            try:
                yield self
            finally:
                _enter(outer)

    def command(self, *words, host=None):
        """The command line that runs `words` on a host, or else beside the head."""
        on_host = ["ip", "netns", "exec", host] if host else []
        return ["nsenter", "-t", str(self.pid), "-n", "-m", "--wd=.", *on_host, *map(str, words)]

    def entrance(self, host):
        """A function, fit to be pickled, that moves the thread that calls it to a host."""
        return partial(_enter_at, f"/proc/{self.pid}/root/run/netns/{host}")

    def run(self, *words, host=None):
        command = self.command(*words, host=host)
        return subprocess.check_output(command, text=True, timeout=60)

    def bytes_through(self, interface):
        """Both ways. `uplink-a` joins the blocks, and `a0-ib0` is a0's port on its fabric."""
        counters = (f"/sys/class/net/{interface}/statistics/{way}_bytes" for way in ("rx", "tx"))
        return sum(map(int, self.run("cat", *counters).split()))

    def uplink_bytes(self):
        return self.bytes_through("uplink-a")

    def processes(self, title):
        """The live processes of the rig's Ray that have `title` in their command line."""
        found = []
        for process in psutil.Process(self.pid).parent().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def leftovers(self):
        """What jobs hold: actors, placement groups, and children of fork servers. Call inside."""
        held = subprocess.check_output([sys.executable, "-c", HELD], text=True, timeout=60)
        forks = self.processes("skerry_worker.node.process.server")
        children = [process for process in forks if process.parent() in forks]
        actors = self.processes("ray::Rank") + self.processes("ray::Supervisor")
        return held.splitlines() + [f"process {process.pid}" for process in children + actors]

    def set_rate(self, rate):
        for end in ("uplink-a", "uplink-b"):
            self._limit(end, rate)

    @contextmanager
    def round_trip(self, seconds):
        """Adds so much to a round trip between the blocks. Meant for rates of tens of Mbit/s."""
        command = self.command(sys.executable, RIGS / "relay.py", seconds / 2)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
            if not relay.stdout.readline():
                raise RuntimeError("The relay did not start. Its error is on standard error.")
            yield

    @contextmanager
    def slow_fabrics(self, rate):
        """Limits what each host receives from its block, which is otherwise unlimited."""
        ports = [f"{host}-ib0" for host in HOSTS]
        for port in ports:
            self._limit(port, rate)
        try:
            yield
        finally:
            for port in ports:
                self.run("tc", "qdisc", "delete", "dev", port, "root")

    def _limit(self, interface, rate):
        bucket = f"tbf rate {rate} burst 256k latency 200ms"
        self.run(*f"tc qdisc replace dev {interface} root {bucket}".split())

    @contextmanager
    def cut(self, interface="uplink-a"):
        self.run("ip", "link", "set", interface, "down")
        try:
            yield
        finally:
            self.run("ip", "link", "set", interface, "up")


def two_blocks(
    *, rate="200mbit", cpus=1, gpus=0, private=None, ray=True, dashboard=False, lean=False
):
    """Hosts a0, a1, b0 and b1, with a labelled Ray cluster. See the scripts for the settings.

    A `lean` Ray takes less CPU time than a user's, so it is for tests and not for benchmarks.
    """
    settings = {"RATE": rate, "CPUS": cpus, "GPUS": gpus, "PRIVATE": private or ""}
    settings["DASHBOARD"] = str(dashboard).lower()
    if lean:
        settings |= CALM | LEAN
    return _hold([RIGS / "two-blocks", *[RIGS / "ray-on-blocks"] * ray], settings)


def offline():
    """A network that has only loopback."""
    return _hold([RIGS / "offline"], {})


def host_of(process):
    """What tells the rig's hosts apart."""
    return Path(f"/proc/{process.pid}/ns/net").readlink()


def unroutable_attempts(pid):
    """How often anything on the process's network has tried an address that it has no route to.

    Datagrams to a closed port count too, which is how a question to a local name server shows.
    """
    rows = [line.split() for line in Path(f"/proc/{pid}/net/snmp").read_text().splitlines()]
    counters = {
        name: value
        for names, values in zip(rows[::2], rows[1::2], strict=True)
        for name, value in zip(names, values, strict=True)
    }
    if (ipv6 := Path(f"/proc/{pid}/net/snmp6")).exists():
        counters |= dict(line.split() for line in ipv6.read_text().splitlines())
    return sum(int(counters.get(name, 0)) for name in ("OutNoRoutes", "Ip6OutNoRoutes", "NoPorts"))


def require_rigs():
    """Skips a test on a machine that cannot build the rigs. In CI that is a failure."""
    from tests.service.process import missing  # benchmarks use the rigs without pytest

    tools = all(map(shutil.which, ("ip", "tc", "unshare", "nsenter")))
    if not tools or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        missing("the rigs need root and iproute2")


@contextmanager
def _hold(scripts, settings):
    environment = os.environ | {k: str(v) for k, v in settings.items()} | {"PYTHON": sys.executable}
    process = subprocess.Popen(
        [*scripts, sys.executable, "-uc", HOLDER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,
    )
    try:
        if not (line := process.stdout.readline()):
            raise RuntimeError("The rig did not start. Its error is on standard error.")
        yield Rig(*json.loads(line))
    finally:
        process.communicate(timeout=120)


def _enter_at(path):
    with Path(path).open() as namespace:
        _enter(namespace)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")
