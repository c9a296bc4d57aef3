import os
import re
import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import event, inspect, text

from skerry.access import TokenInfo
from skerry.job import JobState
from skerry_service.errors import StartError
from skerry_service.store import Store, open_database
from skerry_service.store.database import upgrade
from skerry_service.store.listing import Wanted
from skerry_service.store.tables import REVISION, VERSION, Base
from tests.service.process import eventually
from tests.service.records import CHIEF, SPEC, started


def refusal(url):
    try:
        with open_database(url):
            return None
    except StartError as error:
        return str(error)


def schema(connection):
    """Apart from the order of columns. Alembic's own comparison passes over keys and defaults."""
    found = inspect(connection)
    parts = "columns", "foreign_keys", "indexes", "unique_constraints"
    return {
        table: [
            found.get_pk_constraint(table),
            *(sorted(map(repr, getattr(found, f"get_{part}")(table))) for part in parts),
        ]
        for table in found.get_table_names()
    }


def test_migrations_give_the_schema_of_the_models_and_of_a_new_database(database_url):
    with open_database(database_url) as database, database.engine.begin() as connection:
        new = schema(connection)
        Base.metadata.drop_all(connection)
        VERSION.drop(connection)
        upgrade(connection, None)
        migrated = MigrationContext.configure(connection)
        assert compare_metadata(migrated, Base.metadata) == []
        assert (migrated.get_current_revision(), schema(connection)) == (REVISION, new)


def test_a_database_from_a_newer_version_is_refused(database_url):
    with open_database(database_url) as database, database.engine.begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    assert eventually(lambda: "schema 9999, from a newer Skerry" in refusal(database_url))


def test_a_second_server_is_kept_out_and_told_who_holds_the_lease(database_url):
    with open_database(database_url) as database:
        assert f"Another Skerry server (process {os.getpid()} on" in refusal(database_url)
        assert database.renew_lease()


def test_the_lease_of_a_killed_server_is_free(database_url):
    hold = (
        "import sys; from skerry_service.store import open_database\n"
        "with open_database(sys.argv[1]): print('held', flush=True); input()"
    )
    command = [sys.executable, "-c", hold, database_url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        assert f"process {holder.pid}" in refusal(database_url)
        holder.kill()
    eventually(lambda: refusal(database_url) is None, timeout=10)


def test_a_server_whose_connection_broke_learns_that_another_has_the_lease(postgres):
    url = postgres()
    with open_database(url) as first:
        with first.engine.connect() as connection:
            end = "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype = 'advisory'"
            connection.execute(text(end))
        with open_database(url):
            eventually(lambda: not first.renew_lease(), timeout=10)


@pytest.mark.parametrize(
    "url", ["skerry.db", "sqlite://", "mysql://localhost/skerry", "sqlite:///{}/absent/skerry.db"]
)
def test_a_database_that_cannot_be_used_names_the_option(url, tmp_path):
    assert refusal(url.format(tmp_path)).startswith("--database: ")


def test_sqlite_is_in_wal_mode_and_no_query_walks_a_whole_table(tmp_path):
    with open_database(f"sqlite:///{tmp_path}/skerry.db") as database:
        store, queries = Store(database.engine), []
        job_id = started(store)
        event.listen(database.engine, "before_cursor_execute", lambda *a: queries.append(a[2:4]))
        store.events(job_id, 0, 10)
        store.metrics(job_id, 0, 10)
        store.listing.load(store.listing.find(CHIEF, Wanted([JobState.RUNNING])))
        store.needing("a", ["ada"])
        store.count_queued("ada")
        store.uploaders.owners("a")
        store.uploaders.open_to(TokenInfo(name="ada"), ["a", "b"])
        store.with_key("key", SPEC)
        selects = [query for query in queries if query[0].startswith("SELECT")]
        assert len(selects) >= 8
        with database.engine.connect() as connection:
            assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
            for sql, values in selects:
                steps = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {sql}", values).all()
                assert not re.search("SCAN|FOR GROUP BY", str(steps)), sql
