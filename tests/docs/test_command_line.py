"""The command line has just the commands, options, variables and JSON fields that its page has."""

import re

import pytest
import typer

from roost.v1.control_plane_pb2 import GetStatusResponse
from roost.v1.status_pb2 import Job, Waiting
from roost_cli.main import app
from tests.docs.pages import PAGES, ROOT, Page

PAGE = Page(ROOT / "docs/reference/commands.md")
TEXT = PAGE.path.read_text()
VARIABLE = r"\bROOST_[A-Z_]*[A-Z]\b"
# Only Roost's own parts and tests set these.
INTERNAL_VARIABLES = {
    *("ROOST_DOCKER_IMAGE", "ROOST_DOCKER_NETWORK", "ROOST_REDIS_PASSWORD", "ROOST_STOP_COMMAND"),
    *("ROOST_INHERITED_HOME", "ROOST_JOB_ID", "ROOST_JOB_PRIORITY", "ROOST_STAND_IN"),
    "ROOST_JOB_PREEMPTIBLE",
    *("ROOST_KIT", "ROOST_KIT_PATIENCE_S", "ROOST_TICKET", "ROOST_TICKET_CA"),
    *("ROOST_JOB_ENVIRONMENT", "ROOST_REFUSED_NAMES_FILE"),
}
# Messages use it for all four of them.
PREFIXES = {"ROOST_TLS"}


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


COMMANDS = dict(commands(typer.main.get_command(app)))


def options_of(command):
    words = (word for each in command.params for word in each.opts + each.secondary_opts)
    return {word for word in words if word.startswith("-")}


def variables_in(files):
    return {name for file in files for name in re.findall(VARIABLE, file.read_text())} - PREFIXES


def test_the_synopses_have_every_command_and_option_and_no_other():
    usage = "\n".join(block.text for block in PAGE.blocks if block.kind == "usage")
    documented = {}
    for name, rest in re.findall(r"^roost ([a-z]+(?: [a-z]+)?)(.*(?:\n .*)*)", usage, re.M):
        documented.setdefault(name, set()).update(re.findall(r"(?<![\w-])--?[a-z][\w-]*", rest))
    assert documented == {name: options_of(command) for name, command in COMMANDS.items()}


def test_every_variable_is_documented_or_internal():
    code = [*ROOT.glob("services/**/*.py"), *ROOT.glob("shared/roost/**/*.py")]
    chart = [path for path in ROOT.glob("deploy/helm/roost/templates/*") if path.is_file()]
    deployed = [ROOT / "deploy/Dockerfile", *ROOT.glob("docker-compose*.yml"), *chart]
    used, listed = variables_in(code + deployed), variables_in([PAGE.path])
    assert used == listed | INTERNAL_VARIABLES
    assert variables_in(page.path for page in PAGES) == listed - INTERNAL_VARIABLES


def test_a_variable_is_on_the_page_that_it_is_listed_under():
    rows = re.findall(r"^\| \[.+\]\((.+\.md)\) \| (`ROOST_.*)", TEXT, re.M)
    assert rows
    for page, names in rows:
        assert set(re.findall(VARIABLE, names)) <= variables_in([PAGE.path.parent / page]), page


@pytest.mark.parametrize(
    ("row", "message", "beside"),
    [
        ("`status`", GetStatusResponse, {"address", "pid"}),
        ("`why`", Waiting, {"waiting"}),
        ("`submit`, `cancel`", Job, set()),
    ],
)
def test_json_that_is_a_message_has_the_fields_on_the_page(row, message, beside):
    (cell,) = re.findall(rf"^\| {row} \| (.*)", TEXT, re.M)
    assert set(re.findall(r"`(\w+)`", cell)) == {*message.DESCRIPTOR.fields_by_name, *beside}


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_is_whole_and_shows_no_python(name, capsys):
    app([*name.split(), "--help"], prog_name="roost", standalone_mode=False, terminal_width=78)
    usage, rest = capsys.readouterr().out.split("\n", 1)
    assert usage.startswith(f"Usage: roost {name}") and "{" not in usage
    assert not re.search(r"<[a-z=]|\w\.\.\.$", rest, re.M)
    if name:
        assert all(each.help for each in COMMANDS[name].params)
