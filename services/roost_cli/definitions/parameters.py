"""Declares the arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from roost.core.model.errors import InvalidInput

# Whatever follows the first word that is not an option belongs to the user's program.
PASS_THROUGH_ARGUMENTS = {"allow_interspersed_args": False}


def checked_host(host: str | None) -> str | None:
    # A socket reads an empty host as every interface, which an unset variable must not bring about.
    if host is not None and not host.strip():
        raise InvalidInput("--host is empty: give an address of this machine")
    return host


File = Annotated[
    Path,
    Argument(
        metavar="FILE",
        help="A Ray launcher file, a KubeRay manifest or Helm values; - is stdin.",
        readable=False,
    ),
]
Prices = Annotated[
    Path | None,
    Option(metavar="FILE", help="Prices per hour, by node type or instance type.", readable=False),
]
Queues = Annotated[
    Path | None,
    Option(metavar="FILE", help="Queues, in place of the cluster file's.", readable=False),
]
Pick = Annotated[
    str | None, Option(metavar="NAME", help="One of the file's clusters, by name or number.")
]
JobId = Annotated[str, Argument(metavar="ID", help="A job's id, the start of one, or its name.")]
Json = Annotated[bool, Option("--json", help="Write only JSON to stdout.")]
Id = Annotated[
    str,
    Argument(
        metavar="ID", help="Only this: an id, the start of one, or a name.", show_default=False
    ),
]
At = Annotated[
    str | None,
    Option(metavar="TIME", help="As it was then: 23:10, 2026-03-01T23:10Z, or 10m for 10 min ago."),
]
LogFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="Read what `roost export` wrote, and no cluster.", readable=False),
]
Local = Annotated[
    bool, Option("--local", help="Run the nodes as local processes, whatever the provider.")
]
Host = Annotated[
    str, Option(metavar="HOST", callback=checked_host, help="The address to listen on.")
]


def port_option(what: str) -> object:
    help = f"{what}  [default: a free one]"
    return Option(min=0, max=65535, metavar="PORT", help=help, show_default=False)


Port = Annotated[int, port_option("The port to listen on.")]


def cluster_option(help: str) -> object:
    return Option("--cluster", metavar="FILE", help=help, readable=False)
