"""`ray start`, less the route probe that it makes even when it is given --node-ip-address.

Like Skerry's own nodes, it outlasts agents that are slow to start. With LEAN=1 it also forks its
workers as they do, and starts nothing for Ray's dashboard, its metrics or `ray://` clients.
"""

import os
import sys

OTHER_COMMANDS = ("ray.serve.scripts", "ray.dashboard.modules.job.cli", "ray.util.state.state_cli")
"""Their imports are most of the time that `ray start` takes, and it does without them."""
AGENT, IDLE = "--dashboard_agent_command=", 'sh -c "exec sleep infinity"'
"""A raylet must have such an agent, adds options to its command, and ends when that does."""


def make_lean():
    def start_process(command, *arguments, start=services.start_ray_process, **options):
        words = [AGENT + IDLE if word.startswith(AGENT) else word for word in command]
        return start(words, *arguments, **options)

    def start_processes(node, start=Node.start_ray_processes):
        fork_workers(node)
        start(node)

    defer_env_agent()
    services.start_ray_process, Node.start_ray_processes = start_process, start_processes
    Node.start_api_server = Node.start_ray_client_server = lambda *_, **__: None


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(OTHER_COMMANDS))
    os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)  # with it, Ray joins no cluster
    from ray._private import services

    address = sys.argv[sys.argv.index("--node-ip-address") + 1]
    services.node_ip_address_from_perspective = lambda _=None: address
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # turns the probe off in children only

    from ray._private.node import Node
    from ray.scripts.scripts import main

    from skerry_worker.node.ray_private import defer_env_agent, fork_workers, settle_agent_ports

    def start_processes(node, start=Node.start_ray_processes):
        settle_agent_ports(node)
        start(node)

    Node.start_ray_processes = start_processes
    if os.environ.get("LEAN"):
        make_lean()
    main()
