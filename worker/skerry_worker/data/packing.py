"""Samples as they are stored: `seq_len` little-endian 32-bit words each, a word for a token.

A word's low 30 bits are the id. `STARTS` marks a document's first token, and `NO_TARGET` a token
that the loss leaves out. Padding is one more document, of id 0 and without targets.
"""

from array import array
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import numpy as np

from skerry_worker.data.encoding import Run

WORD = np.dtype("<u4")
STARTS = 1 << 31
NO_TARGET = 1 << 30
ID_MASK = NO_TARGET - 1
IGNORED_LABEL = -100


class Counts(NamedTuple):
    documents: int
    tokens: int
    samples: int


def pack(runs: Iterable[Run], seq_len: int, file: BinaryIO) -> Counts:
    """Write samples in the order of their first tokens."""

    def write(slot: int, words: array) -> None:
        if file.tell() != (offset := slot * seq_len * WORD.itemsize):
            file.seek(offset)
        file.write(np.asarray(words, WORD).data)

    documents = tokens = samples = 0
    # The sample being filled keeps its slot while whole samples pass it.
    filling, slot = array("I"), 0
    for run in runs:
        documents, tokens = documents + run.starts, tokens + len(run.ids)
        words = array("I", run.ids)
        if run.starts:
            words[0] |= STARTS | NO_TARGET
        if run.whole:
            write(samples, words)
            samples += 1
            continue
        taken = 0
        while taken < len(words):
            if not filling:
                slot, samples = samples, samples + 1
            room = seq_len - len(filling)
            filling += words[taken : taken + room]
            taken += room
            if len(filling) == seq_len:
                write(slot, filling)
                filling = array("I")
    if filling:
        padding = array("I", [NO_TARGET]) * (seq_len - len(filling))
        padding[0] |= STARTS
        write(slot, filling + padding)
    return Counts(documents, tokens, samples)


def unpack(words: np.ndarray) -> np.ndarray:
    """From words [n, seq_len] to int32 [3, n, seq_len]: ids, positions and shifted labels."""
    batch = np.full((3, *words.shape), IGNORED_LABEL, np.int32)
    ids, positions, labels = batch
    ids[:] = words & ID_MASK
    columns = np.arange(words.shape[1])
    positions[:] = columns - np.maximum.accumulate(np.where(words & STARTS, columns, 0), axis=1)
    labels[:, :-1] = np.where(words[:, 1:] & NO_TARGET, IGNORED_LABEL, ids[:, 1:])
    return batch
