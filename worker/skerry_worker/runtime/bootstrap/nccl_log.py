"""NCCL's log is the only place where it says which network a communicator took."""

import re
import sys
import tempfile
import threading
import time
from collections.abc import MutableMapping
from pathlib import Path

from skerry.plan import Rank
from skerry_worker.errors import InputError
from skerry_worker.runtime.bootstrap.backend import Communicator


class NcclLog:
    """Sends the log to a file, and passes on to standard error what the user would have seen."""

    def __init__(self, environ: MutableMapping[str, str]) -> None:
        self._verbose = environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
        self._lock = threading.Lock()
        self._networks: list[str] = []
        self._offset = 0
        self._folder = tempfile.TemporaryDirectory(prefix="skerry-nccl-")
        self._users_file = environ.get("NCCL_DEBUG_FILE")
        if self._users_file:
            return
        self.path = Path(self._folder.name, "log")
        self.path.touch()
        environ["NCCL_DEBUG_FILE"] = str(self.path)
        if not self._verbose:
            environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT")
        threading.Thread(target=self._follow, name="nccl-log", daemon=True).start()

    def check(self, planned: Communicator, place: Rank) -> str | None:
        """Call once after each communicator's warm-up. Returns any warning."""
        name = f"the {planned.kind} group of ranks {', '.join(map(str, planned.ranks))}"
        if not self._users_file:
            self._read()
        with self._lock:
            taken, self._networks = set(self._networks), []
        said = " and ".join(sorted(taken)) or "a network that its log does not name"
        print(f"NCCL took {said} for {name}.", file=sys.stderr)
        wanted = planned.network
        if wanted != "auto" and {network.lower() for network in taken} - {wanted.lower()}:
            raise InputError(
                "network.cross_block" if planned.crosses_blocks else "network.in_block",
                f"on {place.node} NCCL took {said} for {name}, not {wanted}. Look for NCCL_NET "
                "or NCCL_NET_PLUGIN there, and check that the network exists on that node.",
            )
        # Inside one node NCCL names a network too, but does not use it.
        on_fabric = planned.crosses_nodes and not planned.crosses_blocks
        if wanted == "auto" and on_fabric and "Socket" in taken:
            return (
                f"NCCL found no InfiniBand or other fast network in block {place.block}, so its "
                "nodes talk over TCP sockets, which is far slower. Check that they have "
                "/dev/infiniband and libibverbs, and that NCCL_IB_DISABLE is unset. If the block "
                "has no such network, write network.in_block: Socket."
            )
        return None

    def _follow(self) -> None:
        while self.path.exists():
            self._read()
            time.sleep(0.5)

    def _read(self) -> None:
        with self._lock, self.path.open("rb") as file:
            file.seek(self._offset)
            whole_lines = b"".join(line for line in file if line.endswith(b"\n"))
            self._offset += len(whole_lines)
            for line in whole_lines.decode(errors="replace").splitlines():
                if found := re.search(r"NCCL INFO Using network (.+)", line):
                    self._networks.append(found[1].strip())
                if self._verbose or "NCCL WARN" in line:
                    print(line, file=sys.stderr)
