"""A joined cluster of two blocks. Its nodes have pretend GPUs, and share only the storage."""

import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from skerry.messages.child import Progress
from skerry.messages.tasks import Reported
from skerry.rules.restarts import Restarts
from skerry.spec import JobSpec
from skerry_service.cluster import Cluster, ClusterError
from skerry_service.cluster.demand import Demand, Kind
from skerry_service.planning import plan
from skerry_service.storage import Storage
from skerry_worker.node.actors.handles import INLINE_BYTES
from tests.cluster.jobs import (
    ROOT,
    TASKS,
    eventually,
    finish,
    gone,
    launch,
    pids_of,
    prepared,
    seen_by,
    spec_of,
)
from tests.rigs.blocks import HOSTS, RIGS, require_rigs, two_blocks, unroutable_attempts
from tests.spendable import Spendable


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return Storage(str(tmp_path_factory.mktemp("storage"))).uri


@pytest.fixture(scope="module")
def joined(private, storage):
    @contextmanager
    def join():
        with (
            two_blocks(rate="50mbit", gpus=2, private=private, lean=True) as rig,
            rig.inside(),
            closing(Cluster.join(rig.address, storage, private / "service", tasks=TASKS)) as joined,
        ):
            eventually(lambda: all(node.memory_bytes for node in joined.info().nodes))
            yield rig, joined

    require_rigs()
    with pytest.MonkeyPatch.context() as patch, Spendable(join) as spendable:
        patch.setenv("PYTHONPATH", ROOT)
        yield spendable


@pytest.fixture
def rig(joined):
    return joined.get()[0]


@pytest.fixture
def cluster(joined):
    return joined.get()[1]


@pytest.fixture
def nodes(cluster):
    return dict(zip(HOSTS, cluster.info().nodes, strict=True))


def faults(diagnosis):
    return {check.name: check for check in diagnosis.checks if not check.ok}


def test_labels_make_blocks(cluster):
    info = cluster.info()
    assert [(b.name, b.gpus, b.free_cpus) for b in info.blocks] == [("a", 4, 2), ("b", 4, 2)]
    assert [node.address for node in info.nodes] == list(HOSTS.values())
    assert {
        (node.block_ifname, node.socket_ifname, node.gpu_name, node.gpu_memory_bytes)
        for node in info.nodes
    } == {("ib0", "eth0", None, None)}
    assert not info.autoscaling


def test_data_is_prepared_on_a_worker_that_sees_no_gpu(cluster, private):
    environ = prepared(cluster)["environ"]
    assert environ["HOME"] == str(private / "home")
    assert environ["CUDA_VISIBLE_DEVICES"] == ""


def test_much_data_is_shared_among_all_nodes_with_progress_until_done_or_released(
    cluster, tmp_path, monkeypatch
):
    def signed():
        return [[*map(int, path.name.split())] for path in folder.iterdir()]

    monkeypatch.setattr("skerry_service.cluster.cluster.PROGRESS_S", 0.05)
    (folder := tmp_path / "much").mkdir()
    spec, told = spec_of(str(folder)), []
    with ThreadPoolExecutor() as threads:
        preparing = threads.submit(cluster.prepare, spec, "much", told.append)
        eventually(lambda: Progress(4 * 5, 200) in told)
        assert len({node for _, node, _ in signed()}) == 4
        cluster.release("much")
        with pytest.raises(ClusterError):
            preparing.result(60)
    eventually(lambda: all(gone(pid) for *_, pid in signed()))

    for path in folder.iterdir():
        path.unlink()
    (tmp_path / "go").touch()
    assert prepared(cluster, spec) == {"packed": "to pack"}
    assert sorted(number for number, *_ in signed()) == list(range(20))


def test_ranks_run_where_planned_and_see_their_jobs_gpus(rig, cluster, nodes, storage):
    other = launch(cluster, [nodes["b0"]], {"others": "hang"}, device="cuda")
    pids_of(cluster, other)
    before = rig.uplink_bytes()
    hosts = ["a1", "b0", "a1"]
    large = {"others": "hang", "as long as a plan of many ranks": "x" * INLINE_BYTES}
    job = launch(cluster, [nodes[host] for host in hosts], large, device="cuda")
    assert [node.free_gpus for node in cluster.info().nodes] == [2, 0, 0, 2]
    places = [rig.run("ip", "netns", "identify", pid).strip() for pid in pids_of(cluster, job)]
    assert places == hosts
    assert rig.uplink_bytes() - before < 1_000_000
    eventually(lambda: len(cluster.poll(job, 0, 1).events) == 5)
    cluster.release(job)
    cluster.release(other)
    assert cluster.info().free_gpus == 8

    def visible(job, rank):
        return seen_by(storage, job, rank)["environ"]["CUDA_VISIBLE_DEVICES"]

    assert visible(job, 0) == visible(job, 2) in ("0,1", "1,0")
    assert {visible(job, 1), visible(other, 0)} == {"0", "1"}


def test_doctor_measures_each_block_and_the_uplink(cluster):
    diagnosis = cluster.doctor()
    assert diagnosis.ok
    assert {check.name for check in diagnosis.checks} == {
        "versions",
        "storage",
        "interfaces",
        "links",
    }
    links = dict(c.detail.split(": ") for c in diagnosis.checks if c.name == "links")
    assert links.keys() == {
        "Inside block a, on ib0",
        "Inside block b, on ib0",
        "Blocks a and b, on eth0",
    }
    assert "Mbit/s" in links["Blocks a and b, on eth0"]


def test_speeds_are_measured_once(rig, cluster):
    speeds = cluster.speeds("cpu")
    assert 25e6 < speeds.cross_block * 8 < 55e6
    assert min(speeds.in_node, speeds.in_block) > speeds.cross_block
    assert speeds.flops > 0 and speeds.cores > 0 and speeds.cross_block_latency_s > 0
    assert cluster.speeds("cpu") == speeds


def test_a_wrong_interface_name_fails_the_job_by_name(cluster, nodes):
    job = launch(cluster, [nodes["a0"], nodes["b1"]], network={"socket_ifname": "=eth"})
    (event,) = finish(cluster, job)
    assert event["reason"] == (
        "Preflight failed. On 10.0.0.10, 10.0.0.21, no interface matches '=eth', "
        "from network.socket_ifname. Set it to one of eth0, ib0, lo."
    )


def test_an_interface_that_does_not_reach_the_other_block_fails_the_job(cluster, nodes):
    node = psutil.Process(prepared(cluster)["server"])
    before = unroutable_attempts(node.pid)
    job = launch(cluster, list(nodes.values()), network={"socket_ifname": "ib"})
    reason = finish(cluster, job)[-1]["reason"]
    assert "No link between block a (10.0.0.10, 10.0.0.11) and block b" in reason
    assert "on ib0" in reason and "network.socket_ifname" in reason
    assert unroutable_attempts(node.pid) > before  # the counter that clears Skerry's own Ray


def test_a_second_service_is_apart_and_must_share_its_storage(rig, cluster, nodes, private):
    job = launch(cluster, [nodes["a0"]], {"others": "hang"})
    (pid,) = pids_of(cluster, job)
    other = Cluster.join(
        rig.address, str(private / "disk"), private / "other", identity="other", tasks=TASKS
    )
    try:
        assert (other.supervised(), other.info().free_cpus) == ([], 3)
        other.release(job)
        reason = finish(other, launch(other, [nodes["a1"]]))[-1]["reason"]
        assert f"The storage {private}/disk is not shared with 10.0.0.11" in reason

        cluster.demand(Demand(wishes={"a": Counter({Kind("cuda"): 16})}))
        other.demand(Demand(Counter({Kind("cpu"): 1}), {"b": Counter({Kind("cpu"): 5})}))
        assert demanded() == {"GPU": 16, "CPU": 6}
    finally:
        other.close()
    assert demanded() == {"GPU": 16}
    cluster.demand(Demand(wishes={"a": Counter({Kind("cuda"): 2**31})}))
    cluster.demand(Demand())
    assert demanded() == {}
    assert not gone(pid) and pids_of(cluster, job) == [pid]
    cluster.release(job)


def demanded():
    """What an autoscaler would read."""
    script = """
import os
from ray._raylet import GcsClient

store = GcsClient(os.environ["RAY_ADDRESS"])
print(store.internal_kv_get(b"autoscaler_resource_request", None).decode())
"""
    bundles = json.loads(subprocess.check_output([sys.executable, "-c", script], timeout=60))
    return sum(map(Counter, bundles), Counter())


@pytest.mark.exhaustive
def test_the_real_runtime_trains_across_the_blocks(rig, cluster, private, storage):
    corpus = Path(storage, "corpus.txt")
    corpus.write_text("The tide goes out, and the skerries show. " * 50)
    config = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 4}
    spec = JobSpec.parse(
        {
            "model": {"config": {"model_type": "llama", "num_hidden_layers": 2, **config}},
            "data": {"train": str(corpus), "seq_len": 16},
            "train": {"steps": 5},
            "resources": {"device": "cpu", "workers": 4},
        }
    )
    real = Cluster.join(rig.address, storage, private / "real", identity="real")
    try:
        chosen = plan(spec, real.probe(spec), real.info().nodes)
        dataset = real.prepare(spec)
        uplink, fabric = rig.uplink_bytes(), rig.bytes_through("b0-ib0")
        real.launch("real", "real", 1, spec, chosen, dataset, Restarts(3), Reported())
        events = finish(real, "real")
    finally:
        real.close()
    assert events[-1]["state"] == "succeeded", events[-1]["reason"]
    crossed = sum(event["cross_block_bytes"] for event in events if event["type"] == "step")
    assert crossed == pytest.approx(rig.uplink_bytes() - uplink, rel=0.15)
    assert rig.bytes_through("b0-ib0") - fabric > crossed / 2
    assert Path(storage, "jobs/real/model/config.json").exists()


@pytest.mark.exhaustive
def test_a_node_that_joins_later_is_welcomed_and_examined(rig, cluster, tmp_path):
    (tmp_path / "torch-1.0.dist-info").mkdir()
    (tmp_path / "torch-1.0.dist-info/METADATA").write_text("Name: torch\nVersion: 1.0\n")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '81559, NVIDIA H100 80GB HBM3'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    rig.run("ip", "address", "add", "10.0.0.12/24", "dev", "eth0", host="a1")
    labels = "skerry/block=a,skerry/block-ifname=ib7,skerry/socket-ifname=eth0,skerry/speed=0.5"
    options = f"""--block --address {rig.address} --node-ip-address 10.0.0.12 --num-cpus 0
        --num-gpus 1 --object-store-memory 80000000 --temp-dir /run/netns/late
        --min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port 0
        --labels {labels}"""
    command = rig.command(
        sys.executable, RIGS / "ray_start.py", "start", *options.split(), host="a1"
    )
    paths = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    with subprocess.Popen(command, env=os.environ | paths | {"RAY_NODE_TYPE_NAME": "gpu"}) as ray:
        try:
            (late,) = eventually(lambda: [n for n in cluster.info().nodes if n.gpu_name])
            assert cluster.info().autoscaling
            found = faults(cluster.doctor())
            flops = cluster.speeds("cuda").flops
        finally:
            ray.terminate()
    assert (late.address, late.gpu_memory_bytes) == ("10.0.0.12", 81559 << 20)
    assert (late.speed, late.unusable_speed) == (0.5, None)
    assert found["versions"].detail.startswith("torch is 1.0 on 10.0.0.12, but 2.")
    assert "'ib7', from the label skerry/block-ifname" in found["interfaces"].detail
    assert flops == 1e9 / 0.5  # the scripted rate of the only GPU with a name, at full speed
    eventually(lambda: len(cluster.info().nodes) == 4)


def test_a_cut_uplink_is_named_by_a_job_and_by_doctor(joined, rig, cluster, nodes, request):
    request.addfinalizer(joined.close)  # Ray may have given the far nodes up
    with rig.cut(), ThreadPoolExecutor() as threads:
        doctor = threads.submit(cluster.doctor)
        assert prepared(cluster)
        reason = finish(cluster, launch(cluster, list(nodes.values())))[-1]["reason"]
        fault = faults(doctor.result())["links"]
    assert "No answer from block b (10.0.0.20, 10.0.0.21)" in reason
    assert "from block a (10.0.0.10) on eth0" in reason and "Check the uplink" in reason
    assert fault.nodes == ["10.0.0.20", "10.0.0.21"] and "Check the uplink" in fault.detail
    eventually(lambda: cluster.info().free_cpus == cluster.info().cpus)
