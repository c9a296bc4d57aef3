"""Opening a database: connect, take the lease, migrate."""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    create_engine,
    event,
    insert,
    inspect,
    make_url,
    select,
)
from sqlalchemy.exc import ArgumentError, DBAPIError

from skerry_service.errors import StartError
from skerry_service.store.lease import Renew, database_lease
from skerry_service.store.tables import REVISION, VERSION, Base, Identity

_EXAMPLES = "Write sqlite:////path/to/skerry.db or postgresql://user@host/name."
# Left to the kernel, a query to a host that has vanished would block for a quarter of an hour.
_PATIENCE = {"connect_timeout": 10, "tcp_user_timeout": 30_000, "keepalives_idle": 10}


@dataclass(frozen=True)
class Database:
    engine: Engine
    renew_lease: Renew
    identity: str


@contextmanager
def open_database(url: str | URL) -> Iterator[Database]:
    engine = _connect(url)
    with ExitStack() as stack:
        stack.callback(engine.dispose)
        try:
            renew = stack.enter_context(database_lease(engine))
            _migrate(engine)
        except (DBAPIError, OSError) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            raise StartError(f"--database: cannot open {engine.url}: {cause}") from None
        yield Database(engine, renew, _identity(engine))


def _connect(url: str | URL) -> Engine:
    try:
        url = make_url(url)
        if url.get_backend_name() == "postgresql":
            url = url.set(drivername="postgresql+psycopg")
            return create_engine(url, pool_pre_ping=True, connect_args=_PATIENCE)
    except (ArgumentError, ValueError):
        raise StartError(f"--database: this is not a database URL. {_EXAMPLES}") from None
    except ImportError:
        raise StartError("--database: PostgreSQL needs `pip install 'psycopg[binary]'`.") from None
    if url.drivername != "sqlite" or url.database in (None, "", ":memory:"):
        raise StartError(f"--database: {url} is neither a SQLite file nor PostgreSQL. {_EXAMPLES}")
    engine = create_engine(url, connect_args={"timeout": 30, "isolation_level": None})
    event.listen(engine, "connect", _configure_sqlite)
    # The driver on its own begins no transaction for reads or schema changes.
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine


def _configure_sqlite(connection: sqlite3.Connection, _record: Any) -> None:
    for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _identity(engine: Engine) -> str:
    with engine.begin() as connection:
        if not (name := connection.scalar(select(Identity.name))):
            name = f"skerry-{secrets.token_hex(6)}"
            connection.execute(insert(Identity).values(name=name))
    return name


def _migrate(engine: Engine) -> None:
    with engine.begin() as connection:
        if not inspect(connection).has_table(VERSION.name):
            Base.metadata.create_all(connection, checkfirst=False)
            VERSION.create(connection)
            connection.execute(insert(VERSION).values(version_num=REVISION))
        elif (found := connection.scalar(select(VERSION))) != REVISION:
            upgrade(connection, found)


def upgrade(connection: Connection, found: str | None) -> None:
    """Runs the migrations after the revision that the database has."""
    # Late, since few starts need Alembic, and it is slow to import.
    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    config = Config(attributes={"connection": connection})
    folder = Path(__file__).with_name("migrations")
    config.set_main_option("script_location", str(folder).replace("%", "%%"))
    known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
    if found is not None and found not in known:
        raise StartError(
            f"The database {connection.engine.url} has schema {found}, from a newer Skerry; this "
            f"one knows up to {REVISION}. Upgrade Skerry, or use another --database."
        )
    command.upgrade(config, "head")
