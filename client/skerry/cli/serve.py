"""`skerry serve`."""

from pathlib import Path
from typing import Annotated

from pydantic import ByteSize, TypeAdapter, ValidationError
from typer import BadParameter, Context

from skerry.access import Limits
from skerry.cli.extras import require
from skerry.cli.variables import refuse_unknown_variables, settable
from skerry.sdk.settings import DEFAULT_HOST, DEFAULT_PORT, home

DEFAULTS = Limits()
_option = settable("serve")


def _bytes(text: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise BadParameter(f"{text} is no size. Write one such as 500MB or 2GiB.") from None


def serve(
    context: Context,
    host: Annotated[str, _option("host", "H", "The address to listen on.")] = DEFAULT_HOST,
    port: Annotated[
        int, _option("port", "P", "0 takes a free one.", min=0, max=65535)
    ] = DEFAULT_PORT,
    ray_address: Annotated[
        str | None, _option("ray-address", "A", "Join this Ray cluster. Default: start one here.")
    ] = None,
    node_group: Annotated[
        list[str] | None,
        _option(
            "node-group", "GROUP", "What its autoscaler can start, such as a=4x8xH100. Repeatable."
        ),
    ] = None,
    slots: Annotated[
        int | None,
        _option("slots", "N", "CPU workers of its own Ray. Default: the cores, or 4.", min=1),
    ] = None,
    database: Annotated[
        str | None, _option("database", "URL", "Default: SQLite in SKERRY_HOME.")
    ] = None,
    database_password_file: Annotated[
        Path | None, _option("database-password-file", "FILE", "Holds PostgreSQL's password.")
    ] = None,
    token_file: Annotated[
        Path | None,
        _option("token-file", "FILE", "Holds the admin's token. Default: made in SKERRY_HOME."),
    ] = None,
    storage: Annotated[
        str | None,
        _option("storage", "URI", "Storage that all nodes reach. Default: in SKERRY_HOME."),
    ] = None,
    data_root: Annotated[
        list[Path] | None,
        _option("data-root", "DIR", "A folder that specs may read in place. Repeatable."),
    ] = None,
    allow_uri: Annotated[
        list[str] | None,
        _option(
            "allow-uri", "URI", "s3://, hf:// or a folder there that specs may read. Repeatable."
        ),
    ] = None,
    max_upload: Annotated[
        int, _option("max-upload", "SIZE", "Of one file.", parser=_bytes, show_default="1TiB")
    ] = DEFAULTS.upload_bytes,
    max_rate: Annotated[
        int, _option("max-rate", "N", "Requests a second, for each token.", min=1)
    ] = DEFAULTS.requests_per_s,
    max_queued: Annotated[
        int, _option("max-queued", "N", "Queued jobs, for each owner.", min=1)
    ] = DEFAULTS.queued_jobs,
    max_token_cache: Annotated[
        int | None,
        _option("max-token-cache", "SIZE", "Default: a tenth of the disk, or 1TB.", parser=_bytes),
    ] = None,
    webhook: Annotated[
        str | None, _option("webhook", "URL", "Gets the events of jobs with report_to: webhook.")
    ] = None,
    webhook_secret_file: Annotated[
        Path | None,
        _option("webhook-secret-file", "FILE", "Holds its secret. Default: made in SKERRY_HOME."),
    ] = None,
) -> None:
    """Run the service."""
    refuse_unknown_variables(context)
    # With its own Ray, this machine is also the one that trains.
    require("serve", *(["service"] if ray_address else ["service", "worker"]))
    from skerry_service import server

    options = server.Options(
        home=home(),
        host=host,
        port=port,
        ray_address=ray_address,
        node_groups=node_group or [],
        slots=slots,
        database=database,
        database_password_file=database_password_file,
        token_file=token_file,
        storage=storage,
        data_roots=data_root or [],
        uris=allow_uri or [],
        limits=Limits(
            upload_bytes=max_upload,
            requests_per_s=max_rate,
            queued_jobs=max_queued,
            token_cache_bytes=max_token_cache,
        ),
        webhook=webhook,
        webhook_secret_file=webhook_secret_file,
    )
    server.serve(options)
