"""`skerry node`."""

from typing import Annotated, Any

from typer import Context, Exit

from skerry.cli.extras import lacking, require
from skerry.cli.terminal import note
from skerry.cli.variables import refuse_unknown_variables, settable

_option = settable("node")


def _port(name: str, help: str) -> Any:
    return _option(name, "P", help, min=1024, max=65535)


def node(
    context: Context,
    address: Annotated[str | None, _option("address", "HOST:PORT", "The head to join.")] = None,
    head: Annotated[bool, _option("head", None, "Start the cluster's head instead.")] = False,
    block: Annotated[
        str | None, _option("block", "NAME", "The block: the nodes that share a fast fabric.")
    ] = None,
    block_ifname: Annotated[
        str | None, _option("block-ifname", "NAME", "That fabric's interface.")
    ] = None,
    socket_ifname: Annotated[
        str | None, _option("socket-ifname", "NAME", "The interface that reaches every node.")
    ] = None,
    speed: Annotated[
        float | None,
        _option("speed", "X", "Its devices' speed beside the others'. Default: by GPU type, or 1."),
    ] = None,
    slots: Annotated[
        int | None,
        _option("slots", "N", "CPU workers. Default: the cores; 0 on a head in no block.", min=0),
    ] = None,
    gpus: Annotated[
        int | None, _option("gpus", "N", "Default: all; 0 on a head in no block.", min=0)
    ] = None,
    wait: Annotated[
        int | None, _option("wait", "SECONDS", "For the head to answer. Default: 60.", min=0)
    ] = None,
    grace: Annotated[
        int | None,
        _option(
            "grace", "SECONDS", "For jobs to save at a stop. Default: 300.", min=0, max=24 * 3600
        ),
    ] = None,
    port: Annotated[int | None, _port("port", "The head's. Default: 6379.")] = None,
    no_dashboard: Annotated[
        bool, _option("no-dashboard", None, "Start the head without Ray's dashboard.")
    ] = False,
    dashboard_host: Annotated[
        str | None, _option("dashboard-host", "H", "Default: 127.0.0.1.")
    ] = None,
    dashboard_port: Annotated[int | None, _port("dashboard-port", "Default: 8265.")] = None,
    health_port: Annotated[
        int | None, _port("health-port", "For Ray's /api/healthz. Default: a free one.")
    ] = None,
    metrics_port: Annotated[
        int | None, _port("metrics-port", "For Ray's own metrics. Default: a free one.")
    ] = None,
) -> None:
    """Join this machine to a Ray cluster, or start its head. Stays in the foreground."""
    refuse_unknown_variables(context)
    # A head that trains nothing runs beside the server, and needs no torch.
    trains = not head or block or slots or gpus
    require("node", "worker" if trains or lacking("service") else "service")
    from skerry_service.cluster.machine import NodeOptions, run_node

    options = NodeOptions(
        head=head,
        address=address,
        block=block,
        block_ifname=block_ifname,
        socket_ifname=socket_ifname,
        speed=speed,
        slots=slots,
        gpus=gpus,
        wait=wait,
        grace=grace,
        port=port,
        dashboard=not no_dashboard,
        dashboard_host=dashboard_host,
        dashboard_port=dashboard_port,
        health_port=health_port,
        metrics_port=metrics_port,
    )
    note(run_node(options), "red")
    raise Exit(1)
