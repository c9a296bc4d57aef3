import re

from typer.main import get_command

from docs.spec_reference import PAGE, page
from skerry import AsyncClient, AsyncJob, Client, Job, JobSpec
from skerry.cli import app


def methods(cls):
    return {name for name, member in vars(cls).items() if callable(member) and name[0] != "_"}


def test_the_spec_reference_is_current():
    assert PAGE.read_text() == page(), "run python docs/spec_reference.py"


def test_the_example_spec_is_valid(tmp_path):
    (tmp_path / "job.yaml").write_text(re.search(r"```yaml\n(.*?)```", page(), re.DOTALL)[1])
    assert JobSpec.from_file(tmp_path / "job.yaml").parallel.tensor == 2


def test_every_command_and_option_is_in_the_manual():
    manual = PAGE.with_name("cli.md").read_text()
    for name, command in get_command(app).commands.items():
        assert f"| `{name}" in manual
        for option in (opt for param in command.params for opt in param.opts if "--" in opt):
            assert option in manual


def test_both_clients_have_the_methods_of_the_manual():
    manual = PAGE.with_name("sdk.md").read_text()
    documented = set(re.findall(r"^\| `(\w+)\(", manual, re.MULTILINE))
    for client, job in (Client, Job), (AsyncClient, AsyncJob):
        assert (methods(client) | methods(job)) - {"close", "model_post_init"} == documented
