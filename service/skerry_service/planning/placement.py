"""Which devices a job takes."""

from collections.abc import Sequence
from functools import cache
from itertools import product

from skerry.plan import Degrees
from skerry_service.planning.blocks import Blocks, Host, free_devices
from skerry_service.planning.layout import Layout, Outer, Seating, expert_span

Allotment = tuple[tuple[int, int], ...]
"""Pairs of a bin's index and how much goes into it."""


def fewest(room: Sequence[int], wanted: int) -> Allotment:
    """Fill the largest bins until one holds the rest, then the tightest such. Empty if none do."""
    shares: list[tuple[int, int]] = []
    bins = sorted(range(len(room)), key=lambda index: -room[index])
    for position, index in enumerate(bins):
        if room[index] >= wanted:
            last = min((i for i in bins[position:] if room[i] >= wanted), key=room.__getitem__)
            return (*shares, (last, wanted))
        shares.append((index, room[index]))
        wanted -= room[index]
    return ()


def most(room: Sequence[int], wanted: int) -> Allotment:
    """Share evenly among as many bins as possible. Empty if they hold too little."""
    bins = sorted((i for i in range(len(room)) if room[i]), key=lambda i: -room[i])[:wanted]
    shares = {}
    for left, index in reversed(list(enumerate(bins, 1))):
        shares[index] = min(room[index], wanted // left)
        wanted -= shares[index]
    return () if wanted else tuple((index, shares[index]) for index in bins)


class Placer:
    """Seats one number of workers, in any degrees. Many degrees share a seating, so it caches."""

    def __init__(self, blocks: Blocks, policy: str, workers: int) -> None:
        self.blocks, self.policy, self.workers = blocks, policy, workers
        self._hosts = list(blocks.values())
        self._room = cache(self._find_room)
        self._shares = cache(self._share_blocks)
        self._seating = cache(self._seat)

    def straddles(self, degrees: Degrees) -> int:
        """What `Layout.straddles` will be."""
        sizes = degrees.tensor * degrees.sequence, degrees.tensor
        return sum(not self._shares(size, 1, False) for size in sizes)

    def spread(self, degrees: Degrees) -> int:
        """Over how many blocks `spread` can put whole groups. Under other policies, 0."""
        cell = degrees.tensor * degrees.sequence
        return len(self._shares(cell, 1, True)) if self.policy == "spread" else 0

    def place(self, degrees: Degrees, outer: Outer) -> Layout | None:
        tensor, cell = degrees.tensor, degrees.tensor * degrees.sequence
        whole = (cell, tensor, 1)[self.straddles(degrees)]
        # Spreading groups that already straddle would only cut them further.
        spread = self.policy == "spread" and whole == cell
        if degrees.expert > 1:  # Its group never straddles, nor do the ranks between its members.
            whole = expert_span(degrees, outer)
        if not (shares := self._shares(whole, 1, spread)):
            return None
        # With the number of blocks settled, keep groups in nodes, and cut along `outer` alone.
        aligned = max(whole, self.workers // getattr(degrees, outer))
        for in_node, in_block in product((cell, tensor, 1), (aligned, whole)):
            if in_block % in_node == 0:
                better = self._shares(in_block, in_node, spread)
                if len(better) == len(shares):
                    return Layout(degrees, outer, self._seating(better, cell, tensor))
        raise AssertionError("the last pair tried is the one that was found")

    def _find_room(self, in_node: int) -> list[int]:
        if in_node == 1:
            return free_devices(self.blocks)
        return [sum(host.free // in_node * in_node for host in hosts) for hosts in self._hosts]

    def _share_blocks(self, in_block: int, in_node: int, spread: bool) -> Allotment:
        """Ranks for each block, such that runs of these two sizes stay in a block and a node."""
        room = [free // in_block for free in self._room(in_node)]
        shares = (most if spread else fewest)(room, self.workers // in_block)
        if self.policy == "require_one_block" and len(shares) > 1:
            return ()
        if len(shares) == 1:  # Best fit goes by the devices left over, not by whole runs.
            fits = (index for index, runs in enumerate(room) if runs >= shares[0][1])
            return ((min(fits, key=self._room(1).__getitem__), self.workers),)
        return tuple((index, runs * in_block) for index, runs in shares)

    def _seat(self, shares: Allotment, cell: int, tensor: int) -> Seating:
        runs: list[tuple[Host, int]] = []
        for index, count in shares:
            runs += _seat_in_block(self._hosts[index], count, (cell, tensor, 1))
        return Seating(tuple(runs))


def _seat_in_block(hosts: list[Host], count: int, sizes: Sequence[int]) -> list[tuple[Host, int]]:
    """Whole runs of the first size while nodes hold them, then of the next."""
    free = [host.free for host in hosts]
    runs = []
    for size in sizes:
        room = [left // size for left in free]
        if wanted := min(count // size, sum(room)):
            for index, taken in fewest(room, wanted):
                runs.append((hosts[index], taken * size))
                free[index] -= taken * size
            count -= wanted * size
        if not count:
            break
    return runs
