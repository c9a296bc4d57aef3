"""`skerry serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from skerry.cli.extras import require
from skerry.sdk.settings import DEFAULT_HOST, DEFAULT_PORT, home


def serve(
    host: Annotated[str, Option(metavar="H", help="The address to listen on.")] = DEFAULT_HOST,
    port: Annotated[
        int, Option(min=0, max=65535, metavar="P", help="0 takes a free one.")
    ] = DEFAULT_PORT,
    ray_address: Annotated[
        str | None, Option(metavar="A", help="Join this Ray cluster. Default: start one here.")
    ] = None,
    slots: Annotated[
        int | None,
        Option(min=1, metavar="N", help="CPU workers of its own Ray. Default: the cores, or 4."),
    ] = None,
    database: Annotated[
        str | None, Option(metavar="URL", help="Default: SQLite in SKERRY_HOME.")
    ] = None,
    storage: Annotated[
        str | None,
        Option(metavar="URI", help="Storage that all nodes reach. Default: in SKERRY_HOME."),
    ] = None,
    data_root: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="A folder that specs may read in place. Repeatable."),
    ] = None,
) -> None:
    """Run the service."""
    # With its own Ray, this machine is also the one that trains.
    require("serve", *(["service"] if ray_address else ["service", "worker"]))
    from skerry_service import server

    server.serve(
        home=home(),
        host=host,
        port=port,
        ray_address=ray_address,
        slots=slots,
        database=database,
        storage=storage,
        data_roots=data_root or [],
    )
