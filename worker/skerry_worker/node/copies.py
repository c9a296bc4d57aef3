"""A node's copies of stored files go when their originals have."""

import shutil
import time
from contextlib import suppress

from skerry import storage

UNLABELLED_S = 3600
"""Earlier versions did not note a copy's origin. Such a copy is fetched again if it is wanted."""
ABANDONED_S = 24 * 3600
"""A draft that is so old was left by a task that was killed."""


def drop_deleted(uri: str) -> None:
    """Of the storage at `uri` alone, since this process may not be able to reach any other."""
    for copy in (storage.node_cache() / "files").glob("[0-9a-f]" * 64):
        label = copy.with_suffix(storage.ORIGIN)
        with suppress(FileNotFoundError):  # another service's agent was first
            if label.exists():
                origin = label.read_text()
                is_gone = origin.startswith(storage.join(uri, "")) and not storage.exists(origin)
            else:
                is_gone = time.time() - copy.stat().st_ctime > UNLABELLED_S
            if is_gone:
                copy.unlink()
                label.unlink(missing_ok=True)
    for pattern in (".draft-*", "files/.draft-*"):
        for draft in storage.node_cache().glob(pattern):
            with suppress(FileNotFoundError):
                if time.time() - draft.stat().st_mtime > ABANDONED_S:
                    shutil.rmtree(draft)
