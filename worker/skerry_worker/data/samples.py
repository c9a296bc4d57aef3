"""A job's samples, by number. Nothing is remembered between calls, so any rank may ask for any."""

from typing import Any

import numpy as np

from skerry_worker.data.cache import Entry
from skerry_worker.data.order import held_out_row, kept_row, shuffled
from skerry_worker.data.packing import unpack


class Samples:
    """Batches are int32 [3, n, seq_len]: ids, positions, and the label to predict at each.

    Positions restart with each document and each sample. A label is -100 where there is none.
    """

    def __init__(self, dataset: dict[str, Any], storage: str) -> None:
        self._size, self._eval_size = dataset["samples"], dataset["eval_samples"]
        self._seed = dataset["shuffle_seed"]
        self._train = Entry(storage, dataset["train_key"]).open()
        self._eval = Entry(storage, dataset["eval_key"]).open() if dataset["eval_key"] else None
        self._held = len(self._train) - self._size

    def train(self, start: int, stop: int) -> np.ndarray:
        """Samples `start` to `stop` of an order that runs on through the epochs without end."""
        return unpack(self._train[[self._train_row(number) for number in range(start, stop)]])

    def eval(self, start: int, stop: int) -> np.ndarray:
        """Held-out samples in file order. Like a slice, it stops at the last."""
        numbers = list(range(self._eval_size)[start:stop])
        if self._eval is not None:
            return unpack(self._eval[numbers])
        return unpack(self._train[[held_out_row(n, self._held, len(self._train)) for n in numbers]])

    def _train_row(self, number: int) -> int:
        epoch, index = divmod(number, self._size)
        if self._seed is not None:
            index = shuffled(index, self._size, self._seed, epoch)
        return kept_row(index, self._held, len(self._train))
