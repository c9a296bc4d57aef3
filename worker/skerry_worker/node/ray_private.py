"""Every call and convention of Ray's that is not public. Check these before allowing a new Ray.

Ray has no public calls with timeouts for its control store, and no public way to start a node that
contacts nothing outside. `import ray` has already loaded all that is imported here.
"""

import os
import secrets
import site
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, STDOUT, Popen

from ray._private import services, state
from ray._private.accelerators import get_accelerator_manager_for_resource
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.ray_constants import DASHBOARD_ADDRESS, PROCESS_TYPE_RUNTIME_ENV_AGENT
from ray._private.worker import global_worker
from ray._raylet import (  # type: ignore[attr-defined]
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    persist_port,
)
from ray.core.generated import autoscaler_pb2
from ray.core.generated.common_pb2 import NodeDeathInfo
from ray.core.generated.gcs_pb2 import GcsNodeInfo

from skerry_worker.node.startup import env_agent, worker

TIMEOUT_S = 10
LEAVING_S = 3
"""For the calls of a node that is stopping, perhaps because its head has."""
VITAL = ("gcs_server", "raylet")
AGENT_PORTS = (
    "metrics_agent_port",
    "metrics_export_port",
    "dashboard_agent_listen_port",
    "runtime_env_agent_port",
)
SETTINGS = {
    "worker_niceness": 0,  # Ray's default makes training yield to anything else on the machine
    "kill_worker_timeout_milliseconds": 1000,
    "enable_worker_prestart": False,  # one interpreter per slot, all at once, would delay the start
    "prestart_worker_first_driver": False,
}
LATE_IMPORTS = (
    "ray._common.usage.usage_lib",
    "ray._common.pydantic_compat",
    "ray._private.arrow_serialization",
    "pydantic.v1",
    "starlette.datastructures",
    "pyarrow.json",
)
"""What each worker imports at its first call, if it is installed."""
_python_for = services._build_python_executable_command_memory_profileable
_DASHBOARD, _FOR_USERS, _FOR_AGENTS = b"dashboard", b"webui:url", DASHBOARD_ADDRESS.encode()


@dataclass(frozen=True)
class RayNode:
    id: str
    address: str
    port: int
    cpus: int
    gpus: int
    labels: dict[str, str]
    alive: bool
    lost_at: float | None
    """When Ray gave it up, unless it left in order."""
    managed: bool
    """Whether an autoscaler launched it."""


def all_nodes() -> list[RayNode]:
    return [
        RayNode(
            id=node.node_id.hex(),
            address=node.node_manager_address,
            port=node.node_manager_port,
            cpus=int(node.resources_total.get("CPU", 0)),
            gpus=int(node.resources_total.get("GPU", 0)),
            labels=dict(node.labels),
            alive=node.state == GcsNodeInfo.ALIVE,
            lost_at=node.end_time_ms / 1000
            if node.death_info.reason == NodeDeathInfo.UNEXPECTED_TERMINATION
            else None,
            managed=bool(node.node_type_name or node.instance_id),
        )
        for node in global_worker.gcs_client.get_all_node_info(timeout=TIMEOUT_S).values()
    ]


def free_resources() -> dict[str, dict[str, float]]:
    return state.available_resources_per_node()


def total_resources() -> dict[str, dict[str, float]]:
    return state.total_resources_per_node()


def draining_nodes() -> dict[str, float]:
    """By node id, when it ends at the latest, or 0."""
    return {node_id: ms / 1000 for node_id, ms in state.state.get_draining_nodes().items()}


def dashboard_address() -> str | None:
    address = global_worker.gcs_client.internal_kv_get(_FOR_USERS, _DASHBOARD, TIMEOUT_S)
    return address.decode() if address else None


class Table:
    """Text by key, kept by Ray for as long as the cluster lives."""

    def __init__(self, name: str, prefix: str = "") -> None:
        self._name, self._prefix = name.encode(), prefix.encode()
        self._store = global_worker.gcs_client

    def get(self, key: str) -> str | None:
        value = self._store.internal_kv_get(self._key(key), self._name, TIMEOUT_S)
        return None if value is None else value.decode()

    def put(self, key: str, value: str) -> None:
        self._store.internal_kv_put(self._key(key), value.encode(), True, self._name, TIMEOUT_S)

    def remove(self, key: str) -> None:
        self._store.internal_kv_del(self._key(key), False, self._name, TIMEOUT_S)

    def keys(self) -> list[str]:
        keys = self._store.internal_kv_keys(self._prefix, self._name, TIMEOUT_S)
        return [key.removeprefix(self._prefix).decode() for key in keys]

    def _key(self, key: str) -> bytes:
        return self._prefix + key.encode()


def job_rows() -> Table:
    """What the dashboard's Jobs page lists: by a job's id, the JSON of Ray's `JobInfo`."""
    return Table("job", "_ray_internal_job_info_")


def link_as_job_log(job_id: str) -> None:
    """The job's page in the dashboard then shows this actor's standard error."""
    log = Path(global_worker.get_err_file_path())
    link = log.with_name(f"job-driver-{job_id}.log")
    link.unlink(missing_ok=True)
    link.symlink_to(log.name)


def visible_gpus() -> int:
    manager = get_accelerator_manager_for_resource("GPU")
    found = manager.get_current_node_num_accelerators()
    visible = manager.get_current_process_visible_accelerator_ids()
    return found if visible is None else min(found, len(visible))


class QuietNode(Node):
    """Starts Ray's processes, but the dashboard only when told, so that no job waits for it.

    It is a head unless it `joins` one. Ray counts the devices, and picks the ports, not given.
    """

    def __init__(
        self,
        address: str,
        temp: str,
        *,
        cpus: int | None,
        gpus: int | None = None,
        labels: dict[str, str] | None = None,
        joins: str | None = None,
        head_port: int | None = None,
        dashboard: tuple[str, int],
        health_port: int | None = None,
        metrics_port: int | None = None,
    ) -> None:
        as_head = {
            "gcs_server_port": head_port,
            "dashboard_host": dashboard[0],
            "dashboard_port": dashboard[1],
            "no_monitor": True,
            "_system_config": {k: v for k, v in SETTINGS.items() if f"RAY_{k}" not in os.environ},
        }
        parameters = RayParams(
            node_ip_address=address,
            node_name=address,
            labels=labels,
            num_cpus=cpus,
            num_gpus=gpus,
            temp_dir=temp,
            object_store_memory=200 << 20,  # tensors never pass through it
            # If another Ray had the usual port, no log could be read.
            dashboard_agent_listen_port=health_port or 0,
            metrics_export_port=metrics_port or None,
            include_log_monitor=False,  # it serves drivers, and Skerry's reads logs from storage
            **({"gcs_address": joins} if joins else as_head),
        )
        # Any other kind of head reports to Ray's makers that its usage statistics are off.
        head = not joins
        super().__init__(parameters, head=head, shutdown_at_exit=False, ray_init_cluster=head)

    def start_ray_processes(self) -> None:
        settle_agent_ports(self)
        fork_workers(self)
        defer_env_agent()
        super().start_ray_processes()

    def start_api_server(self, **_: object) -> None:
        """Where Ray would start the dashboard."""

    def vital_processes(self) -> dict[str, Popen[bytes]]:
        """Those without which the node is dead, by name."""
        started = self.all_processes
        return {name: started[name][0].process for name in VITAL if name in started}

    def devices(self) -> tuple[int, int]:
        """The GPUs and the CPU slots that it offers."""
        offer = self.get_resource_and_label_spec()
        return offer.num_gpus, offer.num_cpus

    def log_folder(self) -> str:
        return self.get_logs_dir_path()

    def start_dashboard(self, *, strict: bool = False) -> str | None:
        """Returns its address, which Ray also publishes. Unless `strict`, a failure gives None."""
        # Unless its home holds this file, the dashboard asks cloud metadata services where it is.
        Path(self.temp_dir, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=self.temp_dir)
        os.environ["TMPDIR"] = self.temp_dir  # it makes sockets there too
        # Ray's start waits for the dashboard to write this.
        self.get_gcs_client().internal_kv_del(_FOR_AGENTS, False, _DASHBOARD)
        super().start_api_server(include_dashboard=True, raise_on_failure=strict)
        return self.webui_url

    def publish_dashboard(self, address: str) -> None:
        self.get_gcs_client().internal_kv_put(_FOR_USERS, address.encode(), True, _DASHBOARD)

    def release_dashboard(self) -> list[int]:
        """Returns the dashboard's pid, if it runs, for the caller to end."""
        # Without an address, the node's agent would log an error every second.
        address = f"{self._ray_params.dashboard_host}:{self._ray_params.dashboard_port}"
        self.get_gcs_client().internal_kv_put(_FOR_AGENTS, address.encode(), True, _DASHBOARD)
        return [started.process.pid for started in self.all_processes.pop("dashboard", [])]


def reserve_port() -> int:
    """Bound but not listening while this process lives, so that only its server will take it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    port: int = holder.getsockname()[1]
    holder.detach()
    return port


def settle_agent_ports(node: Node) -> None:
    """A raylet dies if an agent takes 15 s to report a port, as it may on a busy machine."""
    parameters = node._ray_params
    for name in AGENT_PORTS:
        if not getattr(parameters, name):
            setattr(parameters, name, reserve_port())
    # Ray does not pass this one to the raylet, which looks for it in the agent's file.
    port = parameters.dashboard_agent_listen_port
    persist_port(node._session_dir, node._node_id, DASHBOARD_AGENT_LISTEN_PORT_NAME, port)


def fork_workers(node: Node) -> Popen[bytes]:
    """Call before its raylet starts. Returns the template, which ends with the calling thread."""
    parameters, address = node._ray_params, f"skerry-{secrets.token_hex(16)}"
    program, parameters.worker_path = parameters.worker_path, worker.__file__
    parameters.env_vars = {worker.ADDRESS: address, worker.PROGRAM: program}
    log = Path(node.get_logs_dir_path(), "worker_template.log")
    with socket.socket(socket.AF_UNIX) as listener, log.open("a") as output:
        listener.bind(f"\0{address}")
        listener.listen(socket.SOMAXCONN)
        arguments = str(listener.fileno()), str(os.getpid()), program
        return Popen(
            [sys.executable, "-Pm", "skerry_worker.node.startup.template", *arguments],
            stdin=DEVNULL,
            stdout=output,
            stderr=STDOUT,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # Ctrl-C is for the node, which gives notice
        )


def defer_env_agent() -> None:
    """For the raylets that this process starts from now on. Their ports must be settled."""

    def python_for(component: str, session_dir: str, unbuffered: bool = True) -> list[str]:
        if component == PROCESS_TYPE_RUNTIME_ENV_AGENT:
            return [sys.executable, env_agent.__file__]
        return _python_for(component, session_dir, unbuffered)

    services._build_python_executable_command_memory_profileable = python_for


def drain_self(node: Node, reason: str, grace_s: float) -> None:
    kind = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION  # the one that a busy node cannot refuse
    deadline_ms = int((time.time() + grace_s) * 1000)
    node.get_gcs_client().drain_node(node.node_id, kind, reason, deadline_ms, timeout=LEAVING_S)


def was_drained(ended: Node) -> bool:
    drains = NodeDeathInfo.AUTOSCALER_DRAIN_PREEMPTED, NodeDeathInfo.AUTOSCALER_DRAIN_IDLE
    return any(
        node.node_id.hex() == ended.node_id and node.death_info.reason in drains
        for node in ended.get_gcs_client().get_all_node_info(timeout=LEAVING_S).values()
    )


def refused_request() -> list[tuple[dict[str, float], dict[str, str], int]] | None:
    """The bundles, labels and counts of a request that the autoscaler says it cannot meet.

    None if no autoscaler reports, as the first version of Ray's does not.
    """
    answer = global_worker.gcs_client.get_cluster_status(timeout_s=TIMEOUT_S)
    report = autoscaler_pb2.GetClusterStatusReply.FromString(answer).autoscaling_state
    if not report.ByteSize():
        return None
    return [
        (
            dict(part.request.resources_bundle),
            {
                constraint.label_key: constraint.label_values[0]
                for selector in part.request.label_selectors
                for constraint in selector.label_constraints
            },
            part.count,
        )
        for request in report.infeasible_cluster_resource_constraints
        for part in request.resource_requests
    ]
