"""The environment that NCCL and CUDA need, set before either starts."""

from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

from skerry_worker.bootstrap.nccl_conf import SYSTEM_CONF, from_files
from skerry_worker.errors import InputError

MOST_SOCKETS = 64

Environment = MutableMapping[str, str]


def configure(
    spec: dict[str, Any], plan: dict[str, Any], rank: int, environ: Environment
) -> list[str]:
    """Returns warnings. Raises `InputError` where NCCL would hang or ignore the plan."""
    if plan["device"] != "cuda":
        return []
    me = plan["ranks"][rank]
    files = from_files(environ, SYSTEM_CONF)
    warnings = _free_the_network(plan, me["node"], environ, files)
    _name_the_interface(spec, plan, me, environ, files)
    _check_socket_count(me["node"], {k: value for k, (value, _) in files.items()} | dict(environ))
    if spec["mp"]["async_allreduce"] and plan["parallel"]["tensor"] > 1:
        # With one hardware queue, the all-reduce gets its SMs before the product that follows.
        connections = environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        if connections != "1":
            warnings.append(
                f"CUDA_DEVICE_MAX_CONNECTIONS is {connections} on {me['node']}. Before Blackwell, "
                "mp.async_allreduce overlaps only if it is 1 or unset."
            )
    if spec["train"]["deterministic"]:
        environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # On an error, abort the communicator and raise, so that the rank can say what happened.
    environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in environ:  # its older name
        environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # the flight recorder names a hang
    return warnings


def _free_the_network(
    plan: dict[str, Any], node: str, environ: Environment, files: dict[str, tuple[str, Path]]
) -> list[str]:
    """`NCCL_NET` would override every group's own network."""
    networks = {group["network"] for group in plan["groups"]}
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
    spec: dict[str, Any],
    plan: dict[str, Any],
    me: dict[str, Any],
    environ: Environment,
    files: Mapping[str, object],
) -> None:
    if given := spec["network"]["socket_ifname"]:
        environ["NCCL_SOCKET_IFNAME"] = given
    elif me["socket_ifname"]:  # a label is one interface, and NCCL would take it for a prefix
        environ["NCCL_SOCKET_IFNAME"] = f"={me['socket_ifname']}"
    elif environ.get("NCCL_SOCKET_IFNAME") or "NCCL_SOCKET_IFNAME" in files:
        pass
    elif any(group["crosses_blocks"] for group in plan["groups"]):
        raise InputError(
            "network.socket_ifname",
            f"the job spans blocks, but node {me['node']} names no interface that reaches them "
            "all, and NCCL would choose an InfiniBand one. Set this field, the node's "
            "skerry/socket-ifname label, or NCCL_SOCKET_IFNAME in its environment.",
        )


def _check_socket_count(node: str, settings: Mapping[str, str]) -> None:
    threads, each = (settings.get(k, "") for k in ("NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD"))
    if threads.isdigit() and each.isdigit() and int(threads) * int(each) > MOST_SOCKETS:
        raise InputError(
            "network",
            f"NCCL_SOCKET_NTHREADS {threads} x NCCL_NSOCKS_PERTHREAD {each} on {node} is more "
            f"than NCCL's limit of {MOST_SOCKETS}. Lower one of them.",
        )
