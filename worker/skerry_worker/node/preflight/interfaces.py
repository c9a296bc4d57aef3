"""Which interface a setting means on a node, and what is wrong if it means none."""

from collections.abc import Iterator

from skerry.cluster import Check
from skerry_worker.nccl_conf import matching
from skerry_worker.node.preflight.sites import Site, finding, grouped, listed


def socket_setting(site: Site) -> tuple[str | None, str]:
    """A pattern, and where it comes from."""
    if site.spec_ifname:
        return site.spec_ifname, "network.socket_ifname"
    if site.socket_ifname:
        return f"={site.socket_ifname}", "the label skerry/socket-ifname"
    return site.facts.nccl_ifname, "NCCL_SOCKET_IFNAME"


def socket_interface(site: Site) -> tuple[str, str] | None:
    """Name and address of the interface that reaches every node. By default it is Ray's."""
    if pattern := socket_setting(site)[0]:
        return _first_usable(pattern, site)
    names = [name for name, address in site.facts.interfaces.items() if address == site.address]
    return names[0] if names else "Ray's interface", site.address


def block_interface(site: Site) -> tuple[str, str] | None:
    return _first_usable(f"={site.block_ifname}", site) if site.block_ifname else None


def check_interfaces(sites: list[Site], *, cuda: bool, must_name: bool) -> list[Check]:
    """With `must_name`, NCCL is to run on sockets across blocks, where its own choice hangs."""
    faults: dict[tuple[str, str], list[Site]] = {}
    for site in sites:
        for fault in _faults(site, cuda, must_name):
            faults.setdefault(fault, []).append(site)
    if faults:
        return [
            finding("interfaces", False, nodes, f"On {listed(nodes)}, {fault}. {fix}.")
            for (fault, fix), nodes in faults.items()
        ]
    return [
        finding("interfaces", True, nodes, summary)
        for summary, nodes in grouped(sites, _summary).items()
    ]


def _first_usable(pattern: str, site: Site) -> tuple[str, str] | None:
    interfaces = site.facts.interfaces
    names = matching(pattern, interfaces)
    return next(((name, address) for name in names if (address := interfaces[name])), None)


def _faults(site: Site, cuda: bool, must_name: bool) -> Iterator[tuple[str, str]]:
    interfaces = site.facts.interfaces
    choices = ", ".join(sorted(name for name, address in interfaces.items() if address))
    sockets = socket_setting(site)
    # NCCL drives a fabric by RDMA, for which its interface needs no address.
    for pattern, origin, needs_address in (
        (*sockets, True),
        (site.block_ifname and f"={site.block_ifname}", "the label skerry/block-ifname", not cuda),
    ):
        if not pattern:
            continue
        if not (names := matching(pattern, interfaces)):
            given = pattern[1:] if "label" in origin else pattern
            yield f"no interface matches {given!r}, from {origin}", f"Set it to one of {choices}"
        elif needs_address and not _first_usable(pattern, site):
            yield (
                f"the interface {names[0]}, from {origin}, is down or has no address",
                f"Bring it up, or name one of {choices}",
            )
    if must_name and not sockets[0]:
        yield (
            "nothing names the interface that reaches other blocks",
            "Set network.socket_ifname, the label skerry/socket-ifname or NCCL_SOCKET_IFNAME "
            f"to one of {choices}",
        )


def _summary(site: Site) -> str:
    sockets = socket_interface(site)
    fabric = f"{site.block_ifname} inside the block, " if site.block_ifname else ""
    return f"Uses {fabric}{sockets and sockets[0]} between nodes."
