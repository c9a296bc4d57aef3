"""The interface for gloo. Left alone it goes by the host name, which may resolve to 127.0.1.1."""

import fcntl
import socket
import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from skerry.plan import Rank
from skerry_worker.errors import InputError
from skerry_worker.nccl_conf import matching, socket_ifname

SIOCGIFADDR = 0x8915
INTERFACES = Path("/sys/class/net")


def socket_interface(place: Rank, environ: Mapping[str, str]) -> str:
    """The one that reaches every node: as named for NCCL, or else by the node's address."""
    addresses = _addresses()
    if pattern := place.socket_ifname or socket_ifname(environ):
        names = matching(pattern, addresses)
    else:
        pattern = "127.0.0.1" if place.node.startswith("127.") else place.node
        names = [name for name, address in addresses.items() if address == pattern]
    if not names:
        raise InputError(
            "network.socket_ifname",
            f"no interface on {place.node} matches {pattern}. Name one of {', '.join(addresses)}.",
        )
    return names[0]


def link_gbit(interface: str) -> float | None:
    """None where the driver does not say."""
    with suppress(OSError, ValueError):
        return max(0, int((INTERFACES / interface / "speed").read_text())) / 1000 or None
    return None


def _addresses() -> dict[str, str]:
    """Asked of the kernel, since the runtime starts without psutil."""
    found = {}
    with socket.socket() as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has none
                answer = fcntl.ioctl(handle, SIOCGIFADDR, struct.pack("256s", name.encode()))
                found[name] = socket.inet_ntoa(answer[20:24])
    return found
