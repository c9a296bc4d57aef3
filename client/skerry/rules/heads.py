"""How attention heads are divided over a tensor group, and then over a sequence group."""

from skerry.rules.ranges import share


def splits_kv(heads: int, kv_heads: int, ranks: int) -> bool:
    """Keys and values stay whole where two ranks' query heads would share one of them."""
    per_kv = max(1, heads // max(1, kv_heads))
    return all(share(heads, index, ranks).start % per_kv == 0 for index in range(ranks))


def kv_heads_in_use(heads: int, kv_heads: int, index: int, ranks: int) -> list[int]:
    """Where they are whole: the one that all of a rank's queries use, or else one for each."""
    used = [head // (heads // kv_heads) for head in range(heads)[share(heads, index, ranks)]]
    return used[:1] if len(set(used)) == 1 else used


def traded_heads(heads: int, kv_heads: int, ranks: int) -> tuple[int, int]:
    """For a sequence group: how often each key-value head is repeated, and the blank heads added.

    Just enough repeats for every rank to get whole ones. Failing that, one for each query.
    """
    per_kv = heads // kv_heads
    fitting = (n for n in range(1, per_kv) if per_kv % n == 0 and kv_heads * n % ranks == 0)
    return next(fitting, per_kv), -heads % ranks
