"""The key-value store at which a job's ranks meet."""

import resource
import socket
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

TIMEOUT = timedelta(seconds=120)


def host_store(address: str, announce: Callable[[str], None]) -> dist.Store:
    """Bind any free port and keep the socket, so that no other job can take it meanwhile."""
    # Each rank makes up to three connections, and the usual soft limit is 1,024 files.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=4096)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        address, port, is_master=True, timeout=TIMEOUT, master_listen_fd=listener.detach()
    )
    announce(f"{address}:{port}")
    return store


def join_store(rendezvous: str) -> dist.Store:
    address, _, port = rendezvous.rpartition(":")
    return dist.TCPStore(address, int(port), timeout=TIMEOUT)
