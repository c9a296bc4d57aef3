"""Jobs on a server that keeps nothing itself, and storage and data on a real S3 server."""

import gzip
import hashlib
import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress

import fsspec
import httpx
import pytest

from skerry import Client, JobSpec, storage
from skerry.faults import SpecError
from skerry.job import JobState
from skerry_service import garbage
from skerry_service.cluster.head import Head, credentials
from skerry_service.errors import StartError
from skerry_service.inventory import BLIND, Inventory
from skerry_service.s3 import Bucket
from skerry_service.storage import Storage
from skerry_service.store import Store, open_database
from skerry_worker import tasks
from skerry_worker.errors import InputError
from skerry_worker.node.ray_private import reserve_port
from tests.client.specs import TEXT, tiny
from tests.data.test_formats import jsonl, parquet
from tests.service.jobs import ENDLESS, Jobs
from tests.service.process import PACED, ROOT, ServerProcess, eventually, missing
from tests.service.test_garbage import FIRST, job_in, stand_in
from tests.service.test_sources import put

KEY, SECRET = "test-key", "test-secret"
NARROW_KEY = "narrow-key"
RIGHTS = {
    KEY: ["Admin"],
    NARROW_KEY: [f"{action}:bucket/skerry/*" for action in ("Read", "Write", "List")],
}
IDENTITIES = [
    {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
    for key, actions in RIGHTS.items()
]


@pytest.fixture(scope="module")
def environment():
    with pytest.MonkeyPatch.context() as patch:
        yield patch


@pytest.fixture(scope="module")
def s3(tmp_path_factory, environment):
    """SeaweedFS on loopback, and an environment that points S3 clients at it alone."""
    if not shutil.which("weed"):
        missing("SeaweedFS is not on PATH: micromamba create -p DIR -c conda-forge seaweedfs")
    folder = tmp_path_factory.mktemp("seaweed")
    (folder / "s3.json").write_text(json.dumps({"identities": IDENTITIES}))
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = {name: reserve_port() for name in names}
    command = [
        *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.electionTimeout=100ms"),
        "-master.raftHashicorp=false",
        *("-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    for name, value in {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
    }.items():
        environment.setenv(name, value)

    def answers():
        assert weed.poll() is None, (folder / "log").read_text()
        with suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False)

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as weed,
    ):
        try:
            eventually(answers)
            files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
            files.mkdir("bucket")
            yield files
        finally:
            weed.kill()


@pytest.fixture(scope="module")
def server(s3, postgres, tmp_path_factory):
    """As it is deployed: on a Ray that no server owns, and with credentials for one folder."""
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", ROOT, prepend=os.pathsep)
            patch.setenv("AWS_ACCESS_KEY_ID", NARROW_KEY)
            head = Head.start(tmp_path_factory.mktemp("ray"), 4, tied=True, tasks=PACED)
            stack.callback(head.stop)
            for name, value in credentials(head.token).items():
                patch.setenv(name, value)
            server = ServerProcess(
                tmp_path_factory.mktemp("home"),
                *("--ray-address", head.address, "--database", postgres()),
                *("--storage", "s3://bucket/skerry", "--data-root", tmp_path_factory.getbasetemp()),
                tasks=PACED,
            )
        server.command[:0] = ["env", "--default-signal=HUP"]  # the tests may run under nohup
        yield stack.enter_context(server)


def test_on_a_joined_ray_and_postgresql_a_job_outlives_a_clean_stop(server, tmp_path):
    with Jobs(server, tmp_path) as jobs:
        job_id = jobs.submit(ENDLESS)
        before = jobs.training(job_id)
        assert server.stop(signal.SIGHUP) == 0
        shutil.rmtree(server.home / "ray")  # as on another machine: only the database knows the job
        server.start()
        after = jobs.training(job_id, step=jobs.get(job_id)["step"] + 10)
        assert (after["state"], after["workers"]) == ("running", before["workers"])
        assert jobs.cancel(job_id)["state"] == "cancelled" and jobs.free_slots() == 4


def test_a_job_is_uploaded_paused_resumed_downloaded_and_deleted_on_s3(s3, server, tmp_path):
    (tmp_path / "corpus.txt").write_text(TEXT)
    with Client(server.url, server.token) as client:
        spec = tiny(str(tmp_path / "corpus.txt"), ENDLESS, checkpoint={"every": 5, "keep": 1})
        job = client.submit(spec)
        assert any(event.type == "checkpoint" for event in job.events()), job.reason
        paused = job.pause(timeout=90).step
        assert job.state == "paused" and s3.find(f"bucket/skerry/jobs/{job.id}/checkpoints")

        job.resume({"parallel": {"data": 2}, "train": {"steps": paused + 2}}).wait(timeout=120)
        assert (job.state, job.warnings) == ("succeeded", []), job.reason
        assert [event.attempt for event in job.metrics()] == [1] * paused + [2, 2]
        assert {(line.attempt, line.rank) for line in job.logs()} >= {(1, 0), (2, 1)}
        model = job.download(tmp_path / "model")
        stored = s3.cat_file(f"bucket/skerry/jobs/{job.id}/model/config.json")
        assert (model / "config.json").read_bytes() == stored and any(model.glob("*.safetensors"))

        kinds = client.du().kinds
        assert kinds["models"] == s3.du(f"bucket/skerry/jobs/{job.id}/model")
        assert kinds["uploads"] == len(TEXT) and not client.gc().warnings

        job.delete()
        assert job.id not in str(s3.find("bucket")) and s3.find("bucket/skerry/files")
    assert not server.storage.exists()


def test_data_is_read_from_s3_as_a_file_a_folder_or_a_glob_and_afresh_once_edited(s3, tmp_path):
    def documents(source):
        spec = JobSpec.parse(tiny(f"s3://bucket/{source}"))
        return tasks.dataset_of(spec, str(tmp_path)).documents

    rows = [{"text": "a row"}] * 4
    s3.pipe("bucket/set/a.jsonl.gz", gzip.compress(jsonl(rows[:1])))
    s3.pipe("bucket/set/more/b.parquet", parquet(rows[:2]))
    assert [*map(documents, ["set/a.jsonl.gz", "set", "set/", "set/*/*.parquet"])] == [1, 3, 3, 2]
    s3.pipe("bucket/set/more/b.parquet", parquet(rows))
    assert documents("set") == 5
    with pytest.raises(InputError, match=r"data\.train: found no file at s3://bucket/absent"):
        documents("absent")


@pytest.fixture
def calls(s3, monkeypatch):
    """The requests that this process makes, with credentials for the folder `skerry`."""
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": NARROW_KEY, "secret": SECRET})
    made, call = [], type(s3)._call_s3

    def noted(files, method, *more, **options):
        made.append(method)
        return call(files, method, *more, **options)

    monkeypatch.setattr(type(s3), "_call_s3", noted)
    monkeypatch.setattr(Bucket, "call", noting(Bucket.call, made))
    return made


def noting(call, made):
    return lambda bucket, method, **more: made.append(method) or call(bucket, method, **more)


def test_credentials_for_a_prefix_will_do(s3, calls):
    Storage("s3://bucket/skerry/fresh")
    storage.remove("s3://bucket/skerry/fresh")
    assert not s3.find("bucket/skerry/fresh")
    assert not {"head_bucket", "create_bucket"} & set(calls)
    with pytest.raises(StartError, match="--storage: cannot use"):
        Storage("s3://bucket/elsewhere")


def test_a_file_of_any_size_fits_the_parts_that_s3_takes_and_is_never_copied(
    s3, calls, monkeypatch
):
    assert all(storage.part_bytes(size) * 10_000 >= size for size in (2**40 + 1, 5 * 2**40))
    monkeypatch.setattr(storage, "PART_BYTES", 5 * 2**20)  # the least that S3 takes
    monkeypatch.setattr(storage, "MOST_PARTS", 2)
    root, content = "s3://bucket/skerry/large", bytes(range(256)) * 45_000
    sha256, uploads = hashlib.sha256(content).hexdigest(), Storage(root)
    for name in ("0" * 64, sha256):
        calls.clear()
        incoming = uploads.receive(name, len(content))
        incoming.write(content)
        assert uploads.upload_size(name) is None and list(Inventory(root).drafts("files"))
        with suppress(SpecError):
            incoming.commit()
        incoming.close()
        assert not list(Inventory(root).drafts("files"))
    assert storage.names(f"{root}/files") == [sha256] and uploads.read_upload(sha256) == content
    assert calls.count("upload_part") == 2 and "copy" not in str(calls)
    assert uploads.upload_size(put(uploads, b"")) == 0

    calls.clear()
    with storage.publish(f"{root}/rank-00000.safetensors") as draft:
        draft.write_bytes(content)
    assert calls.count("upload_part") == 2


def test_multipart_uploads_that_lost_their_writers_are_aborted(s3, calls, tmp_path, monkeypatch):
    root = "s3://bucket/skerry/killed"

    def begin(path):
        key = {"Bucket": "bucket", "Key": f"skerry/killed/{path}"}
        key["UploadId"] = s3.call_s3("create_multipart_upload", **key)["UploadId"]
        s3.call_s3("upload_part", **key, PartNumber=1, Body=b"part")
        return path

    def removed():
        return {(each.path, each.bytes) for each in garbage.collect(parts).removed}

    with open_database(f"sqlite:///{tmp_path}/skerry.db") as database:
        parts = stand_in(Store(database.engine), root)
        failed, deleted = (job_in(parts.store, JobState.FAILED) for _ in range(2))
        save, rescue = (begin(f"jobs/{failed}/{FIRST}{end}/part") for end in ("", "-rescue"))
        upload = begin("files/on-its-way")
        begin(f"jobs/{deleted}/{FIRST}-rescue/part")
        parts.storage.delete_job(deleted)
        assert removed() == {(save, 4)} and not removed()

        clock = Bucket.clock
        for later_s, path in (garbage.RESCUE_S, rescue), (garbage.DAY_S, upload):
            monkeypatch.setattr(Bucket, "clock", lambda bucket, s=later_s: clock(bucket) + s + 5)
            assert removed() == {(path, 4)}
        assert not s3.list_multipart_uploads("bucket")

    refused = Inventory("s3://bucket/elsewhere")
    assert not list(refused.drafts("files")) and refused.warnings == {BLIND}
