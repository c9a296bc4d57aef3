"""`skerry serve`."""

from pathlib import Path
from typing import Annotated

from pydantic import ByteSize, TypeAdapter, ValidationError
from typer import BadParameter, Option

from skerry.access import Limits
from skerry.cli.extras import require
from skerry.sdk.settings import DEFAULT_HOST, DEFAULT_PORT, home

DEFAULTS = Limits()


def _bytes(text: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise BadParameter(f"{text} is no size. Write one such as 500MB or 2GiB.") from None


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
    allow_uri: Annotated[
        list[str] | None,
        Option(
            metavar="URI", help="s3://, hf:// or a folder there that specs may read. Repeatable."
        ),
    ] = None,
    max_upload: Annotated[
        int, Option(parser=_bytes, metavar="SIZE", help="Of one file.", show_default="1TiB")
    ] = DEFAULTS.upload_bytes,
    max_rate: Annotated[
        int, Option(min=1, metavar="N", help="Requests a second, for each token.")
    ] = DEFAULTS.requests_per_s,
    max_queued: Annotated[
        int, Option(min=1, metavar="N", help="Queued jobs, for each owner.")
    ] = DEFAULTS.queued_jobs,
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
        uris=allow_uri or [],
        limits=Limits(upload_bytes=max_upload, requests_per_s=max_rate, queued_jobs=max_queued),
    )
