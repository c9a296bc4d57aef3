"""The token cache in storage: `tokens/<key>/samples.bin`, committed by `index.json` beside it.

An entry's bytes follow from its key, so two jobs that build it at once publish the same files.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from skerry_worker.data.encoding import Run
from skerry_worker.data.packing import WORD, Counts, pack
from skerry_worker.storage import exists, fetch, join, publish

VERSION = 1
"""Goes up with any change to the stored words, or to the samples that the same input gives."""


class Entry:
    def __init__(self, storage: str, key: str) -> None:
        self.key = key
        self._samples = join(storage, "tokens", key, "samples.bin")
        self._index = join(storage, "tokens", key, "index.json")

    @classmethod
    def of(cls, storage: str, recipe: Any) -> "Entry":
        """The entry for `recipe`: plain data that holds all that the samples depend on."""
        return cls(storage, hashlib.sha256(json.dumps([VERSION, recipe]).encode()).hexdigest())

    def counts(self) -> Counts | None:
        """None until the entry is committed."""
        if not (exists(self._index) and exists(self._samples)):
            return None
        index = json.loads(fetch(self._index).read_bytes())
        return Counts(*(index[name] for name in Counts._fields))

    def write(self, runs: Iterable[Run], seq_len: int) -> Counts:
        with publish(self._samples) as draft, draft.open("wb") as file:
            counts = pack(runs, seq_len, file)
        with publish(self._index) as draft:
            draft.write_text(
                json.dumps({"version": VERSION, "seq_len": seq_len} | counts._asdict())
            )
        return counts

    def open(self) -> np.ndarray:
        """The words, [samples, seq_len], memory-mapped."""
        index, path = json.loads(fetch(self._index).read_bytes()), fetch(self._samples)
        shape = index["samples"], index["seq_len"]
        if index["version"] != VERSION:
            raise ValueError(f"{self._index} has version {index['version']}, not {VERSION}.")
        if path.stat().st_size != shape[0] * shape[1] * WORD.itemsize:
            raise ValueError(f"{self._samples} is damaged. Remove it, and submit the job again.")
        return np.memmap(path, WORD, "r", shape=shape)
