"""`ray start`, less the route probe that it makes even when it is given --node-ip-address.

Like Skerry's own nodes, it outlasts agents that are slow to start.
"""

import os
import sys

if __name__ == "__main__":
    os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)  # with it, Ray joins no cluster
    from ray._private import services

    address = sys.argv[sys.argv.index("--node-ip-address") + 1]
    services.node_ip_address_from_perspective = lambda _=None: address
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # turns the probe off in children only

    from ray._private.node import Node
    from ray.scripts.scripts import main

    from skerry_worker.node.ray_private import settle_agent_ports

    def start_processes(node, start=Node.start_ray_processes):
        settle_agent_ports(node)
        start(node)

    Node.start_ray_processes = start_processes
    main()
