"""A plan, drawn: the choice, ranks by block, each group's network, and the runners-up."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.text import Text

from skerry import plan as model
from skerry.cli.terminal import counted, plain, size, table, warning_text
from skerry.rules.experts import most_held

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)

RANKS_DRAWN = 64
"""In a larger job, a block's ranks are given as ranges."""


def summary(plan: model.Plan) -> str:
    ranks = counted(len(plan.ranks), "GPU" if plan.device == "cuda" else "CPU worker")
    blocks = counted(len({rank.block for rank in plan.ranks}), "block")
    sharded = ", sharded parameters" * plan.shard_params
    return f"{_degrees(plan.parallel)} on {ranks} in {blocks}, {plan.precision}{sharded}"


def draw_plan(plan: model.Plan, step_tokens: int) -> Group:
    parts = [_figures(plan, step_tokens), _blocks(plan)]
    if plan.groups:
        parts.append(table(("Group", "Ranks", "Spans", "Network"), _group_rows(plan)))
    if plan.alternatives:
        parts.append(_alternatives(plan))
    parts += map(warning_text, plan.warnings)
    spaced = [piece for part in parts for piece in (Text(), part)]
    return Group(*spaced[1:])


def _degrees(degrees: model.Degrees) -> str:
    factors = [f"{name} {n}" for name, n in degrees if n > 1 and name != "expert"]
    experts = f" (expert {degrees.expert})" * (degrees.expert > 1)
    return (" x ".join(factors) or "data 1") + experts


def _parameters(total: int, trained: int) -> str:
    if trained == total:
        return f"{total:,}, and all train"
    return f"{total:,}, of which {trained:,} train ({100 * trained / total:.3g}%)"


def _experts(plan: model.Plan) -> str:
    ranks = plan.parallel.tensor * plan.parallel.expert
    held = dict.fromkeys([plan.experts // ranks, most_held(plan.experts, plan.parallel)])
    return f"{plan.experts} a layer, and {' or '.join(map(str, held))} of them on a rank"


def _seconds(seconds: float) -> str:
    """To three digits, since layouts often differ by a few percent."""
    return f"{seconds:.3g} s" if seconds < 999 else f"{seconds:,.0f} s"


def _figures(plan: model.Plan, step_tokens: int) -> RenderableType:
    state = max(rank.state_bytes for rank in plan.ranks)
    room = f" of {size(plan.gpu_memory_bytes)}" if plan.gpu_memory_bytes else ""
    memory = (
        f"about {size(plan.memory_per_rank_bytes)}{room}; weights, gradients and optimizer take"
    )
    speed = f"about {float(f'{step_tokens / plan.step_s:.3g}'):,.0f} tokens a second"
    if plan.ideal_step_s:
        speed += f", an MFU of {plan.ideal_step_s / plan.step_s:.0%}"
    rows = [("Layout", summary(plan))]
    if plan.parameters and plan.trained_parameters:
        rows.append(("Parameters", _parameters(plan.parameters, plan.trained_parameters)))
    if plan.experts:
        rows.append(("Experts", _experts(plan)))
    if len(plan.stages) > 1:
        rows.append(("Layers by stage", " ".join(map(str, plan.stages))))
    rows.append(("Microbatch", f"{plan.device_microbatch_size:g} a device"))
    if plan.shard and plan.parallel.data * plan.parallel.sequence > 1:
        overlap = str(plan.overlap_param_sync).lower()
        rows.append(("Optimizer", f"shard: {plan.shard}, overlap_param_sync: {overlap}"))
    if plan.rescues is not None:
        without = "the steps since the last checkpoint, or since a later copy in memory"
        lost = "the step in flight" if plan.rescues else without
        rows.append(("A lost worker", f"costs {lost}"))
    rows.append(("Memory per rank", f"{memory} {size(state)}"))
    if plan.rehearsed_memory_bytes:
        rows.append(("Rehearsed", f"{size(plan.rehearsed_memory_bytes)} on the fullest rank"))
    early = f", and {_seconds(plan.warmup_step_s)} in the warm-up" if plan.warmup_step_s else ""
    rows += [
        ("Across blocks", f"{size(plan.cross_block_bytes)} a step"),
        ("Step time", f"about {_seconds(plan.step_s)}{early}"),
        ("Speed", speed),
    ]
    return table(None, rows)


def _blocks(plan: model.Plan) -> RenderableType:
    split = [name for name, degree in plan.parallel if degree > 1]
    unequal = ["speed", "samples"] * any(rank.speed != plan.ranks[0].speed for rank in plan.ranks)
    panels = []
    for block, ranks in _grouped(plan.ranks, lambda rank: rank.block).items():
        nodes = _grouped(ranks, lambda rank: rank.node)
        if len(plan.ranks) > RANKS_DRAWN:
            facts = [("ranks", _ranges(r.rank for r in ranks)), ("nodes", str(len(nodes)))]
            body = table(None, facts + [(name, _span(r[name] for r in ranks)) for name in unequal])
        else:
            rows = [
                (
                    node if rank is held[0] else "",
                    rank.rank,
                    *(_span([rank[name]]) for name in (*split, *unequal)),
                )
                for node, held in nodes.items()
                for rank in held
            ]
            body = table(("node", "rank", *split, *unequal), rows)
        panels.append(Panel(body, title=plain(f"block {block}", "bold"), expand=False))
    return Group(*(Columns(panels[row : row + 4]) for row in range(0, len(panels), 4)))


def _span(numbers: Iterable[float]) -> str:
    ordered = sorted(numbers)
    return " to ".join(dict.fromkeys(f"{round(n, 3):g}" for n in (ordered[0], ordered[-1])))


def _group_rows(plan: model.Plan) -> Iterator[tuple[object, ...]]:
    alike = _grouped(plan.groups, lambda group: (group.kind, group.crosses_blocks, group.network))
    for (kind, crosses, network), groups in alike.items():
        ranks = " ".join(f"[{_ranges(group.ranks)}]" for group in groups[:4])
        more = f" and {len(groups) - 4:,} more" if len(groups) > 4 else ""
        spans = plain("blocks", "yellow") if crosses else "one block"
        yield kind, ranks + more, spans, network if plan.device == "cuda" else f"{network} (gloo)"


def _alternatives(plan: model.Plan) -> RenderableType:
    rows = [
        (
            _degrees(other.parallel),
            f"{other.device_microbatch_size:g}",
            size(other.memory_per_rank_bytes),
            f"{size(other.cross_block_bytes)} {', '.join(other.crosses_blocks)}".strip(),
            _seconds(other.step_s),
        )
        for other in plan.alternatives
    ]
    return table(("Runner-up", "Microbatch", "Memory", "Across blocks", "Step"), rows)


def _grouped(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _ranges(numbers: Iterable[int]) -> str:
    """`0-3,8`, with the middle left out where it would be long."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs]
    return ",".join(words if len(words) <= 5 else [*words[:2], "...", words[-1]])
