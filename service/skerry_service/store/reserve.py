"""Room that SQLite holds in its own files, so that it can still record a full disk's effects.

Pages that a dropped table leaves stay in the database, and its log is written over, never cut.
"""

import logging
import shutil
import threading

from sqlalchemy import Engine
from sqlalchemy.exc import OperationalError

RESERVE_BYTES = 2**23
"""For about 10,000 events."""


class Reserve:
    def __init__(self, engine: Engine, writing: threading.Lock) -> None:
        self._engine, self._writing = engine, writing

    def top_up(self) -> None:
        if self._engine.name != "sqlite":
            return
        free = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
        try:
            # The log grows as much again, and the disk's last room is for the jobs.
            size = min(RESERVE_BYTES, shutil.disk_usage(str(self._engine.url.database)).free // 8)
            with self._writing, self._engine.begin() as connection:
                if (connection.exec_driver_sql(free).scalar() or 0) < size * 3 // 4:
                    run = connection.exec_driver_sql
                    run(f"CREATE TABLE reserve AS SELECT zeroblob({size})")
                    run("DROP TABLE reserve")
        except (OperationalError, OSError) as error:
            logging.getLogger(__name__).debug("The database's reserve is low: %s", error)
