"""The environment that NCCL and CUDA need, set before either starts."""

import math
from collections.abc import Mapping, MutableMapping
from pathlib import Path

from skerry.plan import Plan, Rank
from skerry.spec import JobSpec
from skerry_worker.errors import InputError
from skerry_worker.nccl_conf import SYSTEM_CONF, from_files
from skerry_worker.runtime.bootstrap.backend import communicators
from skerry_worker.runtime.bootstrap.interfaces import link_gbit, socket_interface

MOST_SOCKETS = 64
SOCKETS_PER_THREAD, GBIT_PER_THREAD = 4, 25
"""NCCL's manual advises four threads of four sockets for 100 Gbit/s."""
UNKNOWN_GBIT = 100
"""Virtual interfaces report no speed, and clouds limit each single stream."""

DEFAULTS = {
    # Connect, and so allocate, now. At a collective's first use memory is at its peak.
    "NCCL_RUNTIME_CONNECT": "0",
    # As many hardware queues as there can be, so that no stream waits behind another's kernel.
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    # On an error, abort the communicator and let the rank live, so that it can rescue its state.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # Torch's monitor would end the process in the middle of a long rescue.
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    # The watchdog sleeps four times this long before it aborts.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250",
    # Each direction of a pipeline has its own communicator, so its messages are meant to queue.
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",
}

Environment = MutableMapping[str, str]


def configure(spec: JobSpec, plan: Plan, rank: int, environ: Environment) -> list[str]:
    """Returns warnings. Raises `InputError` where NCCL would hang or ignore the plan."""
    if plan.device != "cuda":
        return []
    me = plan.ranks[rank]
    files = from_files(environ, SYSTEM_CONF)
    networks = {planned.network for planned in communicators(plan, spec.network)}
    warnings = _free_the_network(networks, me.node, environ, files)
    _name_the_interface(spec, plan, me, environ, files)
    _set_socket_count(me, environ, {key: value for key, (value, _) in files.items()})
    _expand_segments(environ)
    if spec.train.deterministic:
        environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    environ.update({k: value for k, value in DEFAULTS.items() if k not in {*environ, *files}})
    crosses = any(group.crosses_blocks for group in plan.groups)
    if crosses and environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
        warnings.append(
            f"CUDA_DEVICE_MAX_CONNECTIONS is 1 on {me.node}, which makes the compute queue "
            "behind the link between blocks. Unset it: mp.async_allreduce overlaps without it."
        )
    return warnings


def _expand_segments(environ: Environment) -> None:
    """Or activations of changing sizes would fragment the memory that the planner counts on."""
    older = "PYTORCH_CUDA_ALLOC_CONF"  # it wins where both are set
    name = older if environ.get(older) else "PYTORCH_ALLOC_CONF"
    if "expandable_segments" not in (given := environ.get(name, "")):
        environ[name] = ",".join(filter(None, [given, "expandable_segments:True"]))


def _free_the_network(
    networks: set[str], node: str, environ: Environment, files: dict[str, tuple[str, Path]]
) -> list[str]:
    """`NCCL_NET` would override every group's own network."""
    wanted = " and ".join(sorted(networks))

    def conflicts(forced: str) -> bool:
        return len(networks) > 1 or bool({n.lower() for n in networks} - {"auto", forced.lower()})

    warnings = []
    if environ.get("NCCL_NET") and conflicts(environ["NCCL_NET"]):
        warnings.append(
            f"NCCL_NET={environ.pop('NCCL_NET')} in the environment of {node} is unset for this "
            f"job, whose groups use {wanted}. Name a network in network.in_block instead."
        )
    if "NCCL_NET" not in environ and "NCCL_NET" in files and conflicts(files["NCCL_NET"][0]):
        forced, path = files["NCCL_NET"]
        raise InputError(
            "network",
            f"NCCL_NET={forced} in {path} on {node} would override this job's networks "
            f"({wanted}). Remove that line, and name the network in network.in_block.",
        )
    return warnings


def _name_the_interface(
    spec: JobSpec,
    plan: Plan,
    me: Rank,
    environ: Environment,
    files: Mapping[str, object],
) -> None:
    if given := spec.network.socket_ifname:
        environ["NCCL_SOCKET_IFNAME"] = given
    elif me.socket_ifname:  # a label is one interface, and NCCL would take it for a prefix
        environ["NCCL_SOCKET_IFNAME"] = f"={me.socket_ifname}"
    elif environ.get("NCCL_SOCKET_IFNAME") or "NCCL_SOCKET_IFNAME" in files:
        pass
    elif any(group.crosses_blocks for group in plan.groups):
        raise InputError(
            "network.socket_ifname",
            f"the job spans blocks, but node {me.node} names no interface that reaches them "
            "all, and NCCL would choose an InfiniBand one. Set this field, the node's "
            "skerry/socket-ifname label, or NCCL_SOCKET_IFNAME in its environment.",
        )


def _set_socket_count(me: Rank, environ: Environment, files: Mapping[str, str]) -> None:
    """Outside two clouds NCCL gives a connection one socket and no thread of its own."""
    keys = "NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD"
    threads, each = (environ.get(key) or files.get(key, "") for key in keys)
    if not (threads or each):
        gbit = link_gbit(socket_interface(me, environ)) or UNKNOWN_GBIT
        count = min(math.ceil(gbit / GBIT_PER_THREAD), MOST_SOCKETS // SOCKETS_PER_THREAD)
        environ.update(zip(keys, (str(count), str(SOCKETS_PER_THREAD)), strict=True))
    elif threads.isdigit() and each.isdigit() and int(threads) * int(each) > MOST_SOCKETS:
        raise InputError(
            "network",
            f"NCCL_SOCKET_NTHREADS {threads} x NCCL_NSOCKS_PERTHREAD {each} on {me.node} is "
            f"more than NCCL's limit of {MOST_SOCKETS}. Lower one of them.",
        )
