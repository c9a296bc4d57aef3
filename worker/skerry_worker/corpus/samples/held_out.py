"""Which documents a fractional `data.eval` holds out.

Documents fall into groups by a hash of their ids, and a group is held out whole. So all copies of
a document are on one side, in every source, and memory does not grow with the data.
Pairs fall into groups by their prompts.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import BinaryIO, NamedTuple

import numpy as np

from skerry.rules.ranges import ceil_div
from skerry_worker.corpus.samples.pairs import pairs_in
from skerry_worker.corpus.tokens.words import EXAMPLES, FURTHER, ID_MASK, NO_TARGET, STARTS, Block

GROUPS = 2**20
GROUP = np.dtype("<u4")
BASE = np.uint64(0x9E3779B97F4A7C15)

Grouping = Callable[[Iterable[Block], int], Iterator[tuple[np.ndarray, np.ndarray]]]
"""From a source's blocks and `seq_len`, the groups and sizes of its documents, some at a time.
An empty document comes first."""


class _Census(NamedTuple):
    """A source's groups that have something to learn from, and their tokens."""

    groups: np.ndarray
    tokens: np.ndarray


class Split:
    """Reads each source's blocks once to choose. `scratch` keeps the group of every document."""

    def __init__(
        self,
        sources: Iterable[Iterable[Block]],
        fraction: float,
        seq_len: int,
        scratch: BinaryIO,
        grouping: Grouping | None = None,
    ) -> None:
        self._scratch, self._offsets, counted = scratch, [], []
        for blocks in sources:
            self._offsets.append(scratch.tell())
            tokens = np.zeros(GROUPS, np.int64)
            for groups, sizes in (grouping or _by_content)(blocks, seq_len):
                np.add.at(tokens, groups, sizes)
                scratch.write(groups.tobytes())
            counted.append(_Census(np.flatnonzero(tokens), tokens[tokens > 0]))
        self._held = _choose([each for each in counted if len(each.groups)], fraction)

    def side(self, source: int, blocks: Iterable[Block], *, held: bool) -> Iterator[Block]:
        """Of that source's blocks, the documents that are held out, or the others."""
        self._scratch.seek(self._offsets[source])
        groups = self._next_groups(1)
        for block in blocks:
            lengths = np.diff(_edges(block))
            groups = np.concatenate([groups[-1:], self._next_groups(len(lengths) - 1)])
            if (wanted := self._held[groups] == held).any():
                yield _only(block, np.repeat(wanted, lengths))

    def _next_groups(self, count: int) -> np.ndarray:
        return np.frombuffer(self._scratch.read(count * GROUP.itemsize), GROUP)


def samples_at_the_end(fraction: float, tokens: int, seq_len: int) -> int:
    """How many to hold out of a lone text: enough for a target, and never all. 0 if it is short."""
    most = (tokens - 2) // seq_len
    kept = min(max(round((1 - fraction) * tokens / seq_len), 1), most)
    return ceil_div(tokens, seq_len) - kept if kept > 0 else 0


def _choose(sources: list[_Census], fraction: float) -> np.ndarray:
    """For each group, whether it is held out: at least one if any can be, and no source's all."""
    held, reserved = np.zeros((2, GROUPS), bool)
    for groups, tokens in sources:
        reserved[groups[tokens.argmax()]] = True
    settled = reserved.copy()
    # Small sources choose first, since a large one has its share of whatever they take.
    for groups, tokens in sorted(sources, key=lambda source: len(source.groups)):
        free = ~settled[groups]
        wanted = fraction * tokens.sum() - tokens[held[groups]].sum()
        held[groups[free][_nearest(tokens[free], wanted)]] = True
        settled[groups] = True
    if sources and not held.any():
        groups, tokens = map(np.concatenate, zip(*sources, strict=True))
        if (free := ~reserved[groups]).any():
            held[groups[free][tokens[free].argmin()]] = True
    return held


def _nearest(sizes: np.ndarray, wanted: float) -> np.ndarray:
    """Which to take for a sum near `wanted`: in turn all that fit, and one more if that helps."""
    taken = np.zeros(len(sizes), bool)
    for at, size in enumerate(sizes.tolist()):
        if size <= wanted:
            taken[at], wanted = True, wanted - size
    if len(rest := np.flatnonzero(~taken)):
        smallest = rest[sizes[rest].argmin()]
        taken[smallest] = sizes[smallest] < 2 * wanted
    return taken


def by_prompt(everything: Iterable[Block]) -> Grouping:
    """A pair's group is that of the shortest prompt, in any source, with which its own begins.

    So the later turns of a chat stay with its first, whose prompt and answer they give away.
    """
    prompts = (sides.prompt for block in everything for _, sides in pairs_in(block))
    # A start token alone is no prompt, and begins every other.
    known = np.unique(np.fromiter((_hashes(ids)[-1] for ids in prompts if len(ids) > 1), np.uint64))

    def group(prompt: np.ndarray) -> int:
        hashes = _hashes(prompt)
        is_known = np.searchsorted(known, hashes) < np.searchsorted(known, hashes, "right")
        is_known[-1] = True
        return zlib.crc32(prompt[: is_known.argmax() + 1].data) % GROUPS

    def grouping(blocks: Iterable[Block], seq_len: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        yield np.zeros(1, GROUP), np.zeros(1, np.int64)
        for block in blocks:
            pairs = [sides for _, sides in pairs_in(block)]
            sizes = [0 if s.fault(seq_len) else sum(map(len, s.fitted(seq_len))) for s in pairs]
            yield np.array([group(sides.prompt) for sides in pairs], GROUP), np.array(sizes)

    return grouping


def _hashes(ids: np.ndarray) -> np.ndarray:
    """Of each of its beginnings, by a polynomial in 64 bits."""
    return np.cumsum((ids + np.uint64(1)) * np.cumprod(np.full(len(ids), BASE)))


def _by_content(blocks: Iterable[Block], seq_len: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    digest = size = 0
    for block in blocks:
        edges, ids = _edges(block), (block.words & ID_MASK).data
        digests = [zlib.crc32(ids[: edges[1]], digest)]
        digests += [zlib.crc32(ids[start:stop]) for start, stop in pairwise(edges[1:].tolist())]
        sizes = _packed_sizes(block, edges, seq_len)
        sizes[0] += size
        yield np.array(digests[:-1], GROUP) % GROUPS, sizes[:-1]
        digest, size = digests[-1], sizes[-1]
    yield np.array([digest], GROUP) % GROUPS, np.array([size])


def _edges(block: Block) -> np.ndarray:
    """Between its documents. The first stretch, often empty, ends the block before's last one."""
    starts = block.words >= STARTS
    starts[_run_edges(block)[:-1][[run.kind == FURTHER for run in block.runs]]] = False
    return np.concatenate([[0], np.flatnonzero(starts), [len(starts)]])


def _run_edges(block: Block) -> np.ndarray:
    return np.cumsum([0, *(run.length for run in block.runs)])


def _packed_sizes(block: Block, edges: np.ndarray, seq_len: int) -> np.ndarray:
    """The tokens that samples would hold of each document: none of a row that has no target."""
    packed, is_target = np.ones(len(block.words), bool), block.words & NO_TARGET == 0
    for run, start in zip(block.runs, _run_edges(block).tolist(), strict=False):
        if run.length > seq_len and (run.kind in EXAMPLES or run.given == seq_len):
            packed[start + seq_len : start + run.length] = False
    return _counts(packed, edges) * (_counts(packed & is_target, edges) > 0)


def _only(block: Block, wanted: np.ndarray) -> Block:
    lengths = _counts(wanted, _run_edges(block)).tolist()
    runs = [
        run if length == run.length else run._replace(length=length)
        for run, length in zip(block.runs, lengths, strict=True)
        if length
    ]
    return Block(runs, block.words[wanted])


def _counts(flags: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """How many are set between each edge and the next."""
    return np.diff(np.searchsorted(np.flatnonzero(flags), edges))
