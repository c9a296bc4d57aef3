"""The reference pages leave nothing out, and list nothing that is gone."""

import re
from typing import get_args

import httpx

from docs.spec_reference import PAGE, page
from skerry import AsyncClient, AsyncJob, Client, Job, events
from skerry.job import JobInfo
from tests.docs.pages import PAGES, code, within
from tests.docs.shell import skerry_command


def methods(cls):
    ours = (base for base in cls.__mro__ if base.__module__.startswith("skerry.sdk"))
    return {n for base in ours for n, m in vars(base).items() if callable(m) and n[0] != "_"}


def leaves(command, path=()):
    if not hasattr(command, "commands"):
        yield " ".join(path), command
    for name, each in getattr(command, "commands", {}).items():
        yield from leaves(each, (*path, name))


def test_the_spec_reference_is_current():
    assert PAGE.read_text() == page(), "run python docs/spec_reference.py"


def test_every_command_has_a_row_with_its_options():
    rows = [row for row in PAGES["cli.md"].rows if "Does" in row]
    usages = {usage: row for row in rows for usage in code(row["Command"])}
    for name, command in leaves(skerry_command([])[0]):
        usage = next((each for each in usages if f"{each} ".startswith(f"{name} ")), None)
        assert usage, f"cli.md has no row for {name}"
        spans = [usage, *code(usages[usage]["Does"])]
        if "[OPTIONS]" in usage:  # they are on the page that the row links to
            link = within(usages[usage]["Does"], "link")[-1].attrs["href"]
            spans += PAGES[link.partition("#")[0]].code
        documented = {"--set", "--json", *re.findall(r"--[\w-]+", " ".join(spans))}
        options = {option for each in command.params for option in each.opts if "--" in option}
        assert options <= documented, name


def test_both_clients_have_the_methods_of_the_manual():
    documented = set(re.findall(r"^\| `(\w+)\(", PAGES["sdk.md"].text, re.MULTILINE))
    for client, job in (Client, Job), (AsyncClient, AsyncJob):
        assert (methods(client) | methods(job)) - {"close", "model_post_init"} == documented


def test_the_routes_are_those_of_the_openapi_document(service):
    paths = httpx.get(f"{service.url}/openapi.json", trust_env=False).json()["paths"]
    served = {
        (method.upper(), re.sub(r"{.*?}", "{}", path.removeprefix("/v1")))
        for path, operations in paths.items()
        for method in operations
    }
    documented = set()
    for cell in PAGES["api.md"].column("Route"):
        path = None
        for span in reversed(code(cell)):  # `PUT`, `HEAD`, `DELETE /files` share the last path
            method, _, own = span.partition(" ")
            path = own or path
            documented.add((method, re.sub(r"{.*?}", "{}", path.partition("?")[0])))
    assert documented == served


def test_every_field_of_a_job_is_in_both_pages():
    for name in ("api.md", "sdk.md"):
        assert set(JobInfo.model_fields) <= set(PAGES[name].code), name


def test_the_events_and_their_fields_are_the_sdks():
    rows = [row for row in PAGES["api.md"].rows if "Sent" in row]
    documented = {code(row["type"])[0]: set(code(row["Fields"])) for row in rows}
    assert documented == {
        kind.model_fields["type"].default: set(kind.model_fields) - set(events.Event.model_fields)
        for kind in get_args(events._Known)
    }
