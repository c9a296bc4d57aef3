"""What a GPU rank decides before CUDA starts. None of it needs a GPU."""

import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from skerry_worker import tasks
from skerry_worker.errors import InputError
from skerry_worker.node.actors.hangs import SHORTEST_S
from skerry_worker.runtime.bootstrap import cuda, environment, interfaces, mesh
from skerry_worker.runtime.bootstrap.backend import Communicator
from skerry_worker.runtime.bootstrap.cpu import CpuBackend
from skerry_worker.runtime.bootstrap.interfaces import socket_interface
from skerry_worker.runtime.bootstrap.nccl_log import NcclLog
from tests.runtime.lab import RankError, run_ranks
from tests.runtime.pool import patch, tidy


@pytest.fixture
def configure(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "SYSTEM_CONF", tmp_path / "system.conf")
    monkeypatch.setattr(interfaces, "INTERFACES", tmp_path)

    def run(environ, blocks=(2, 2), label="lo", **sections):
        job = lab.job(blocks, parallel={"data": 2, "tensor": 2}, **sections)
        job.plan.device = "cuda"
        job.plan.ranks[0].socket_ifname = label
        environ = {"HOME": str(tmp_path), **environ}
        return environ, environment.configure(job.spec, job.plan, 0, environ)

    return run


def test_nccl_net_in_the_environment_is_unset_for_mixed_networks(configure):
    environ, (warning,) = configure({"NCCL_NET": "IB"})
    assert "NCCL_NET" not in environ
    assert "NCCL_NET=IB in the environment of 127.0.0.1" in warning


@pytest.mark.parametrize(("in_block", "kept"), [("auto", True), ("ib", True), ("Socket", False)])
def test_in_one_block_nccl_net_stays_unless_the_spec_names_another(configure, in_block, kept):
    environ, warnings = configure({"NCCL_NET": "IB"}, blocks=[4], network={"in_block": in_block})
    assert ("NCCL_NET" in environ, not warnings) == (kept, kept)


@pytest.mark.parametrize("name", ["system.conf", ".nccl.conf", "mine.conf"])
def test_nccl_net_in_a_file_is_refused_naming_the_file(configure, tmp_path, name):
    (tmp_path / name).write_text("# NCCL_NET=Socket\nNCCL_DEBUG=WARN\nNCCL_NET=IB\n")
    environ = {"NCCL_CONF_FILE": str(tmp_path / name)} if name == "mine.conf" else {}
    with pytest.raises(InputError, match=f"NCCL_NET=IB in {tmp_path / name} on 127.0.0.1"):
        configure(environ)


def test_the_socket_interface_comes_from_the_spec_then_the_label_then_the_node(configure):
    node = {"NCCL_SOCKET_IFNAME": "l"}
    given = configure(node, network={"socket_ifname": "bond,lo"})
    chosen = [given, configure(node), configure(node, label=None)]
    assert [environ["NCCL_SOCKET_IFNAME"] for environ, _ in chosen] == ["bond,lo", "=lo", "l"]


def test_only_a_job_that_spans_blocks_must_name_an_interface(configure):
    assert "NCCL_SOCKET_IFNAME" not in configure({}, blocks=[4], label=None)[0]
    with pytest.raises(InputError, match=r"network.socket_ifname: .* node 127.0.0.1 names no"):
        configure({}, label=None)


def test_more_sockets_than_nccl_allows_are_refused(configure):
    configure({"NCCL_SOCKET_NTHREADS": "8", "NCCL_NSOCKS_PERTHREAD": "8"})
    with pytest.raises(InputError, match="NTHREADS 16 x NCCL_NSOCKS_PERTHREAD 8"):
        configure({"NCCL_SOCKET_NTHREADS": "16", "NCCL_NSOCKS_PERTHREAD": "8"})


@pytest.mark.parametrize(
    ("mbit", "threads"), [(1000, 1), (25_000, 1), (100_000, 4), (800_000, 16), (-1, 4), ("", 4)]
)
def test_sockets_follow_the_speed_of_the_interface(configure, tmp_path, mbit, threads):
    (tmp_path / "lo").mkdir()
    (tmp_path / "lo" / "speed").write_text(f"{mbit}\n")
    environ, _ = configure({})
    assert (environ["NCCL_SOCKET_NTHREADS"], environ["NCCL_NSOCKS_PERTHREAD"]) == (
        str(threads),
        "4",
    )


def test_an_operators_own_settings_stand(configure, tmp_path):
    (tmp_path / "system.conf").write_text("NCCL_SOCKET_NTHREADS=2\nNCCL_RUNTIME_CONNECT=1\n")
    environ, _ = configure({"PYTORCH_ALLOC_CONF": "expandable_segments:False"})
    assert not environ.keys() & {"NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD"}
    assert "NCCL_RUNTIME_CONNECT" not in environ
    assert environ["PYTORCH_ALLOC_CONF"] == "expandable_segments:False"


def test_nccl_allocates_up_front_and_segments_expand(configure):
    environ, _ = configure({})
    assert environ["NCCL_RUNTIME_CONNECT"] == "0"
    assert environ["PYTORCH_ALLOC_CONF"] == "expandable_segments:True"
    environ, _ = configure({(older := "PYTORCH_CUDA_ALLOC_CONF"): "max_split_size_mb:64"})
    assert environ[older] == "max_split_size_mb:64,expandable_segments:True"


def test_streams_get_hardware_queues_of_their_own_also_with_async_allreduce(configure):
    key, mp = "CUDA_DEVICE_MAX_CONNECTIONS", {"async_allreduce": True}
    assert configure({}, mp=mp)[0][key] == "32"
    environ, (warning,) = configure({key: "1"}, mp=mp)
    assert environ[key] == "1"
    assert f"{key} is 1" in warning


def test_torchs_watchdog_and_an_abort_both_end_within_the_supervisors_patience(configure):
    sleep_s = 4 * int(configure({})[0]["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"]) / 1000
    assert sleep_s + cuda.ABORT_S < SHORTEST_S


def test_groups_are_aborted_side_by_side_and_one_that_never_ends_is_left_behind(monkeypatch):
    monkeypatch.setattr(cuda, "ABORT_S", 1)
    together, ended, release = threading.Barrier(3), [], threading.Event()
    groups = [Mock(abort=lambda: ended.append(together.wait(20))) for _ in range(3)]
    cuda.CudaBackend.abort(None, [Mock(abort=lambda: ended.append(release.wait(20))), *groups])
    assert sorted(ended) == [0, 1, 2]
    release.set()


@pytest.fixture
def took(capsys):
    """Checks a communicator against a log in which NCCL names `network`."""
    log = NcclLog(environ := {})

    def check(network, planned):
        with Path(environ["NCCL_DEBUG_FILE"]).open("a") as file:
            file.write(
                f"a0:7:7 [0] NCCL INFO Using network {network}\na0:7:7 NCCL WARN slow link\n"
            )
        return log.check(planned, Mock(node="a0", block="a"))

    return check


def test_the_network_that_nccl_took_is_checked_group_by_group(took, capsys):
    twins = Communicator("twin", (0, 2), "Socket", crosses_blocks=True, crosses_nodes=True)
    assert took("Socket", twins) is None
    with pytest.raises(InputError, match=r"network.cross_block: on a0 NCCL took IB for the twin"):
        took("IB", twins)
    shown = capsys.readouterr().err
    assert "NCCL WARN slow link" in shown
    assert "NCCL INFO" not in shown


def test_a_block_that_falls_back_to_sockets_is_a_warning_unless_they_are_unused_or_asked_for(took):
    shard = Communicator("shard", (0, 1), "auto", crosses_blocks=False, crosses_nodes=True)
    assert "no InfiniBand or other fast network in block a" in took("Socket", shard)
    assert took("IB", shard) is None
    assert took("Socket", shard._replace(crosses_nodes=False)) is None
    assert took("Socket", shard._replace(network="Socket")) is None


def test_the_jobs_owner_hears_each_blocks_warning_once(lab):
    run = lab.train(_warning_of_blocks, [2, 2], parallel={"data": 4}, train={"steps": 1})
    assert run.warnings == ["block a", "block b"]


@tidy
def _warning_of_blocks(request, emit):
    patch(CpuBackend, "confirm", lambda backend, _: f"block {backend.ranks[backend.rank].block}")
    tasks.run(request, emit)


def test_gloo_goes_by_the_nodes_address_and_never_by_its_host_name():
    assert socket_interface(Mock(node="127.0.1.1", socket_ifname=None), {}) == "lo"
    with pytest.raises(
        InputError, match=r"no interface on 127.0.0.1 matches =nope. Name one of lo"
    ):
        socket_interface(Mock(node="127.0.0.1", socket_ifname="=nope"), {})


def test_a_group_that_never_connects_fails_by_name(lab):
    with pytest.raises(RankError, match=r"InputError: .*tensor group of ranks 0, 1 .* within 2 s"):
        lab.train(_never_connecting, parallel={"tensor": 2})


def _never_connecting(request, emit):
    def confirm(*_):
        threading.Event().wait(60)

    connect = mesh.Mesh._within_timeout

    def within_timeout(self, group, *args):
        mesh.WARM_UP_TIMEOUT_S["cpu"] = 25 if group.kind == "world" else 2
        connect(self, group, *args)

    CpuBackend.confirm, mesh.Mesh._within_timeout = confirm, within_timeout
    tasks.run(request, emit)


def test_a_gpu_job_on_a_torch_without_cuda_says_so(lab):
    if torch.cuda.is_available():
        pytest.skip("this torch has a GPU")
    job = lab.job()
    job.plan.device = "cuda"
    with pytest.raises(RankError, match=r"resources.device: torch .* can use no GPU"):
        run_ranks(job, tasks.run)
