import os

import pytest

from skerry.faults import SpecError
from skerry.messages.child import Line
from skerry.messages.nodes import Facts
from skerry_service.cluster.logs import logs_folder, read_logs
from skerry_worker.nccl_conf import matching, socket_ifname
from skerry_worker.node.preflight.interfaces import check_interfaces
from skerry_worker.node.preflight.links import links_among
from skerry_worker.node.preflight.sites import Site
from skerry_worker.node.process.logs import LogWriter

INTERFACES = {"lo": "127.0.0.1", "eth10": "10.9.0.1", "eth1": "10.0.0.1", "ib0": None}


def site(block="a", nccl_ifname=None, **labels):
    facts = Facts(INTERFACES, {}, nccl_ifname)
    return Site(None, "10.0.0.1", 1, block, facts=facts, **labels)


def faults(node, cuda=False, must_name=False):
    findings = check_interfaces([node], cuda=cuda, must_name=must_name)
    return " ".join(finding["detail"] for finding in findings if not finding["ok"])


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("eth", ["eth10", "eth1"]),
        ("eth1", ["eth1", "eth10"]),
        ("=eth1", ["eth1"]),
        ("=eth1,ib0", ["eth1", "ib0"]),
        ("^eth", ["ib0", "lo"]),
        ("^=eth1,lo", ["eth10", "ib0"]),
        ("=eth", []),
    ],
)
def test_interface_names_follow_nccls_syntax(pattern, names):
    assert matching(pattern, INTERFACES) == names


def test_a_fabric_needs_an_address_only_on_cpus():
    assert "ib0, from the label skerry/block-ifname, is down" in faults(site(block_ifname="ib0"))
    assert not faults(site(block_ifname="ib0"), cuda=True)


def test_nccl_across_blocks_needs_a_named_interface():
    assert "On 10.0.0.1, nothing names" in faults(site(), cuda=True, must_name=True)
    assert not faults(site(nccl_ifname="eth1"), cuda=True, must_name=True)
    assert "from NCCL_SOCKET_IFNAME" in faults(site(nccl_ifname="eno"))


def test_a_label_is_a_whole_name():
    assert "no interface matches 'eth', from the label" in faults(site(socket_ifname="eth"))
    assert not faults(site(socket_ifname="eth", spec_ifname="eth"))


def test_nccls_own_file_can_name_the_interface(tmp_path, monkeypatch):
    (tmp_path / "conf").write_text("#NCCL_SOCKET_IFNAME=ib0\nNCCL_SOCKET_IFNAME==eth1\n")
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "conf"))
    assert socket_ifname(os.environ) == "=eth1"


def test_every_node_tries_its_block_and_each_other_block():
    sites = [site(block) for block in "aaabbc"]
    reached = {node: set() for node in sites}
    for link in links_among(sites):
        reached[link.source].add(link.target.block)
    assert list(reached.values()) == [set("abc")] * 5 + [set("ab")]


@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_log_pages_give_each_line_once_in_order(tmp_path, scheme):
    storage = f"{scheme}{tmp_path}"
    assert read_logs(storage, "job", None, None, 5).items == []
    for attempt in (1, 2):
        writer = LogWriter(logs_folder(storage, "job"), attempt)
        for number in range(10):
            writer.add(number % 2, Line(0.0, f"{attempt}.{number}"))
            if number % 3 == 0:
                writer.flush()
    pages = [read_logs(storage, "job", 1, None, 3)]
    while pages[-1].next:
        pages.append(read_logs(storage, "job", 1, pages[-1].next, 3))
    texts = [line.text for page in pages for line in page.items]
    assert texts == [f"{attempt}.{number}" for attempt in (1, 2) for number in range(1, 10, 2)]
    assert read_logs(storage, "job", 1, tail := pages[-1].tail, 3).items == []
    writer.add(1, Line(0.0, "later"))
    writer.flush()
    assert [line.text for line in read_logs(storage, "job", 1, tail, 3).items] == ["later"]
    with pytest.raises(SpecError, match="cursor"):
        read_logs(storage, "job", None, "../other", 3)
