"""A job's whole life with its storage on a real S3 server, and data read from there."""

import gzip
import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

import fsspec
import httpx
import pytest

from skerry import Client, JobSpec
from skerry_worker import tasks
from skerry_worker.errors import InputError
from tests.client.specs import TEXT, tiny
from tests.data.test_formats import jsonl, parquet
from tests.service.jobs import ENDLESS
from tests.service.process import ServerProcess, eventually, missing

KEY, SECRET = "test-key", "test-secret"


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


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
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user | {"actions": ["Admin"]}]}))
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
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


def test_a_job_is_uploaded_paused_resumed_downloaded_and_deleted_on_s3(s3, tmp_path):
    (tmp_path / "corpus.txt").write_text(TEXT)
    server = ServerProcess(tmp_path / "home", "--storage", "s3://bucket/skerry")
    with server, Client(server.url, server.token) as client:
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
