"""A job's samples, by number. They follow from the number alone, so any rank may ask for any.

The order is plain arithmetic and a hash, so no library's version can change it.
"""

import hashlib
import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from skerry.messages.dataset import Dataset
from skerry_worker.corpus.samples.cache import CachedSamples
from skerry_worker.corpus.tokens.words import WORD, unpack

READS_AHEAD = 2
ROUNDS = 8


class _Stream(NamedTuple):
    words: np.ndarray
    version: int
    kept: int
    """Its samples that are not held out."""

    @property
    def held(self) -> int:
        return len(self.words) - self.kept

    def kept_sample(self, index: int) -> np.ndarray:
        if self.version == 1:
            return self.words[kept_row(index, self.held, len(self.words))]
        return self.words[index]

    def held_sample(self, index: int) -> np.ndarray:
        if self.version == 1:
            return self.words[held_out_row(index, self.held, len(self.words))]
        return self.words[self.kept + index]


class Samples:
    """Batches are int32 [3, n, seq_len]: ids, positions, and the label to predict at each.

    Positions restart with each document and each sample. A label is -100 where there is none.
    """

    def __init__(self, dataset: Dataset, storage: str) -> None:
        self._seed, self._eval_size = dataset.shuffle_seed, dataset.eval_samples
        self._weights = [Fraction(str(source.weight)) for source in dataset.sources]
        self._train = self._eval = [
            _Stream(*CachedSamples(storage, source.key).open(), source.samples)
            for source in dataset.sources
        ]
        if dataset.eval_key:
            self._eval = [_Stream(*CachedSamples(storage, dataset.eval_key).open(), kept=0)]
        self._reader = ThreadPoolExecutor(1, "samples")
        self._ahead: dict[tuple[int, int], Future[np.ndarray]] = {}

    def train(self, start: int, stop: int) -> np.ndarray:
        """Samples `start` to `stop` of an order that runs on through the epochs without end."""
        ready = self._ahead.pop((start, stop), None)
        return ready.result() if ready else self._read(start, stop)

    def prefetch(self, start: int, stop: int) -> None:
        """Read them on another thread now, so that `train` waits for no cold page."""
        if (start, stop) not in self._ahead:
            if len(self._ahead) == READS_AHEAD:
                del self._ahead[next(iter(self._ahead))]
            self._ahead[start, stop] = self._reader.submit(self._read, start, stop)

    def eval(self, start: int, stop: int) -> np.ndarray:
        """Held-out samples in file order. Like a slice, it stops at the last."""
        return self._gather(list(map(self._eval_row, range(self._eval_size)[start:stop])))

    def _read(self, start: int, stop: int) -> np.ndarray:
        return self._gather(list(map(self._train_row, range(start, stop))))

    def _gather(self, rows: list[np.ndarray]) -> np.ndarray:
        words = np.empty((len(rows), self._train[0].words.shape[1]), WORD)
        for at, row in enumerate(rows):
            # Unlike an assignment, this always frees the GIL while a page is read from disk.
            np.take(row[None], [0], axis=0, out=words[at : at + 1], mode="clip")
        return unpack(words)

    def _train_row(self, number: int) -> np.ndarray:
        which, number = mixed(number, self._weights)
        source = self._train[which]
        epoch, index = divmod(number, source.kept)
        if self._seed is not None:
            index = shuffled(index, source.kept, self._seed, epoch)
        return source.kept_sample(index)

    def _eval_row(self, number: int) -> np.ndarray:
        for source in self._eval:
            if number < source.held:
                break
            number -= source.held
        return source.held_sample(number)


def shuffled(position: int, size: int, seed: int, epoch: int) -> int:
    """The item at `position` in this seed's and epoch's permutation of range(size).

    A Feistel network permutes a square that holds the range, without ever listing it.
    A result outside the range goes through again, which keeps the map one to one.
    """
    side = max(math.isqrt(size - 1) + 1, 4)  # a smaller square mixes badly
    while True:
        left, right = divmod(position, side)
        for turn in range(ROUNDS):
            noise = hashlib.blake2b(b"%d %d %d %d" % (seed, epoch, turn, right), digest_size=8)
            left, right = right, (left + int.from_bytes(noise.digest(), "little")) % side
        position = left * side + right
        if position < size:
            return position


def held_out_row(index: int, held: int, total: int) -> int:
    """In a cache entry of version 1, held-out samples are evenly spaced from the first row."""
    return index * total // held


def kept_row(index: int, held: int, total: int) -> int:
    """The rows that `held_out_row` leaves, in order."""
    return ((index + 1) * total - 1) // (total - held)


def mixed(number: int, weights: Sequence[Fraction]) -> tuple[int, int]:
    """The source of sample `number`, and how many samples that source has given before.

    The sources are halved until one is left. The halves take turns as evenly as their weights
    allow, so every stretch of the order has nearly the right shares.
    """
    first = 0
    while len(weights) > 1:
        left, right = weights[: len(weights) // 2], weights[len(weights) // 2 :]
        share = Fraction(sum(left), sum(weights))
        before, after = (math.floor(n * share + Fraction(1, 2)) for n in (number, number + 1))
        if after > before:
            number, weights = before, left
        else:
            number, weights, first = number - before, right, first + len(left)
    return first, number
