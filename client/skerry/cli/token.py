"""`skerry token`."""

from typing import Annotated

from typer import Argument, Option, Typer

from skerry.cli.options import Json
from skerry.cli.terminal import print_json, print_table
from skerry.sdk.blocking import Client

Name = Annotated[str, Argument(metavar="NAME", help="Whose token it is.")]

token = Typer(
    name="token",
    help="Make, list and revoke tokens. For admins.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)


@token.command()
def create(
    name: Name,
    admin: Annotated[
        bool, Option("--admin", help="Let it read and change anyone's jobs, and manage tokens.")
    ] = False,
    viewer: Annotated[
        bool,
        Option("--viewer", help="Let it watch every job and scrape /metrics, and change nothing."),
    ] = False,
    max_priority: Annotated[
        int | None,
        Option(metavar="N", help="Its jobs' highest priority. Default: 0, or any for an admin."),
    ] = None,
    max_devices: Annotated[
        int | None,
        Option(metavar="N", help="The most devices that its jobs hold at once. Default: any."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a token and print it. It cannot be shown again."""
    made = Client().create_token(
        name, admin=admin, viewer=viewer, max_priority=max_priority, max_devices=max_devices
    )
    print(made.model_dump_json() if as_json else made.token)


@token.command()
def ls(as_json: Json = False) -> None:
    """List the tokens' names."""
    tokens = Client().tokens()
    if as_json:
        print_json(tokens)
        return
    rows = [
        (
            each.name,
            "admin" if each.admin else "viewer" if each.viewer else "user",
            "any" if each.max_priority is None else str(each.max_priority),
            str(each.max_devices or "any"),
            f"{each.created_at.astimezone():%Y-%m-%d %H:%M}" if each.created_at else "by serve",
        )
        for each in tokens
    ]
    print_table(("Name", "Role", "Max priority", "Max devices", "Made"), rows)


@token.command()
def revoke(name: Name, as_json: Json = False) -> None:
    """End a token at once. Its jobs go on."""
    revoked = Client().revoke_token(name)
    print(revoked.model_dump_json() if as_json else f"{revoked.name} revoked")
