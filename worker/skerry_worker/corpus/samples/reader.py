"""A job's samples, by number. They follow from the number alone, so any rank may ask for any."""

from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from skerry.messages.dataset import Dataset
from skerry_worker.corpus.samples.cache import CachedSamples
from skerry_worker.corpus.samples.order import held_out_row, kept_row, mixed, shuffled
from skerry_worker.corpus.tokens.words import WORD, unpack

READS_AHEAD = 2


class _Source(NamedTuple):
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
            _Source(*CachedSamples(storage, source.key).open(), source.samples)
            for source in dataset.sources
        ]
        if dataset.eval_key:
            self._eval = [_Source(*CachedSamples(storage, dataset.eval_key).open(), kept=0)]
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
