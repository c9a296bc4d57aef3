"""Models, clusters and specs to plan with."""

from skerry.cluster import Node
from skerry.spec import JobSpec
from skerry_service.planning import ModelShape

GIB = 2**30


def llama(layers, hidden, heads, kv_heads, mlp, vocab, tied=False):
    head_dim = hidden // heads
    query, kv = 2 * hidden * heads * head_dim, 2 * hidden * kv_heads * head_dim
    layer = query + kv + 3 * hidden * mlp + 2 * hidden
    return ModelShape(
        model_type="llama",
        splittable=True,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp=mlp,
        vocab=vocab,
        tied=tied,
        max_positions=None,
        parameters=layers * layer + vocab * hidden * (1 if tied else 2) + hidden,
        layer_query_parameters=query,
        layer_kv_parameters=kv,
        layer_mlp_parameters=3 * hidden * mlp,
        layer_replicated_parameters=2 * hidden,
        position_parameters=0,
    )


SMALL = llama(6, 384, 6, 2, 1024, 4096)
SMOL = llama(30, 576, 9, 3, 1536, 49152, tied=True)
LLAMA_8B = llama(32, 4096, 32, 8, 14336, 128256)
LLAMA_70B = llama(80, 8192, 64, 8, 28672, 128256)


def cluster(*blocks, gpu_gib=None, host_gib=None, gpus=False):
    """A block is a list of nodes; a node is its devices, or a pair of free and all devices."""
    nodes = []
    for index, block in enumerate(blocks):
        for size in block:
            free, total = size if isinstance(size, tuple) else (size, size)
            kind = "gpus" if gpus or gpu_gib else "cpus"
            number = len(nodes)
            nodes.append(
                Node(
                    id=f"n{number}",
                    address=f"10.0.{number // 250}.{number % 250 + 1}",
                    block=f"b{index}",
                    gpu_memory_bytes=gpu_gib and int(gpu_gib * GIB),
                    memory_bytes=host_gib and int(host_gib * GIB),
                    **{kind: total, f"free_{kind}": free},
                )
            )
    return nodes


def unlabelled(*sizes):
    return [node.model_copy(update={"block": None}) for node in cluster(sizes)]


def job(parallel=None, *, batch=16, seq_len=256, workers=None, train=None, **sections):
    resources = {"workers": workers, **sections.pop("resources", {})}
    return JobSpec.parse(
        {
            "model": {"config": {"model_type": "llama"}},
            "data": {"train": "corpus.jsonl", "seq_len": seq_len},
            "train": {"steps": 1, "global_batch_size": batch, **(train or {})},
            "parallel": parallel,
            "resources": resources,
            **sections,
        }
    )


def members(plan, kind):
    return [group.ranks for group in plan.groups if group.kind == kind]


def crossing(plan):
    return {group.kind for group in plan.groups if group.crosses_blocks}
