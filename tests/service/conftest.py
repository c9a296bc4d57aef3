import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from skerry_service.scheduling import scheduler
from skerry_service.storage import Storage
from skerry_service.store import Store, open_database
from tests.service.jobs import Jobs
from tests.service.pretend import PretendCluster
from tests.service.process import missing


@pytest.fixture(scope="session")
def postgres():
    """Makes empty databases on a real server, which listens on a socket file alone."""
    import psycopg

    found = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), shutil.which("initdb")][0]
    if not found:
        missing("PostgreSQL is not installed: apt-get install postgresql")
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root

    with tempfile.TemporaryDirectory() as folder:

        def run(program, *arguments):
            command = [Path(found).with_name(program), "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, timeout=60)

        def new_database():
            name = f"test_{os.urandom(4).hex()}"
            with psycopg.connect(host=folder, user="postgres", autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {name}")
            return f"postgresql://postgres@/{name}?host={folder}"

        if user:
            shutil.chown(folder, user)
        run("initdb", "-U", "postgres", "--auth=trust", "--no-sync", "-E", "UTF8", "--no-locale")
        run("pg_ctl", "-l", f"{folder}/log", "-o", f"-h '' -k {folder} -F", "start")
        yield new_database
        run("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/skerry.db"
    return request.getfixturevalue("postgres")()


@pytest.fixture
def store(database_url):
    with open_database(database_url) as database:
        yield Store(database.engine)


@pytest.fixture
def pretend_storage(monkeypatch, tmp_path):
    """For a pretend cluster. Its changes send no signal, so the scheduler looks often."""
    monkeypatch.setattr(scheduler, "_TICK_S", 0.05)
    return Storage(str(tmp_path / "storage"))


@pytest.fixture
def ray(pretend_storage):
    return PretendCluster(pretend_storage)


@pytest.fixture
def user(service):
    """Makes a token, and gives the headers that send it."""
    names = []

    def user(name, **rights):
        made = service.api.post("/tokens", json={"name": name, **rights})
        names.append(name)
        return {"Authorization": f"Bearer {made.raise_for_status().json()['token']}"}

    yield user
    for name in names:
        service.api.delete(f"/tokens/{name}")


@pytest.fixture
def jobs(service, tmp_path):
    with Jobs(service, tmp_path) as jobs:
        yield jobs
