"""Declares the commands that read a cluster's present or past: status, why, tasks and others."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from roost.core.model.errors import InvalidInput
from roost_cli.definitions.help import PlainHelp
from roost_cli.definitions.parameters import (
    At,
    Id,
    Json,
    LogFile,
    Pick,
    cluster_option,
)
from roost_cli.inputs.source import optional_source

app = typer.Typer()

Since = Annotated[
    str | None, Option(metavar="TIME", help="As in 23:10, 2026-03-01T23:10Z, or 8h for 8 h ago.")
]
Until = Annotated[str | None, Option(metavar="TIME", help="In the same forms.")]


@app.command(cls=PlainHelp)
def status(
    everything: Annotated[
        bool, Option("--all", help="Include what has ended, and cut no list short.")
    ] = False,
    watch: Annotated[bool, Option("--watch", help="Keep it up to date, until Ctrl-C.")] = False,
    at: At = None,
    log: LogFile = None,
    json: Json = False,
) -> None:
    """Show nodes, their usage, and the work that runs or waits."""
    from roost_cli.commands import queries

    queries.status(at=at, log=log, everything=everything, watch=watch, json=json)


@app.command(cls=PlainHelp)
def why(
    id: Id = "",
    at: At = None,
    log: LogFile = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Read a running Ray cluster instead, at its HOST:6379."),
    ] = None,
    cluster: Annotated[
        Path | None, cluster_option("With --ray: its cluster file, for node types and caps.")
    ] = None,
    pick: Pick = None,
    json: Json = False,
) -> None:
    """Say why work waits and what would fix it, or why it failed."""
    source = optional_source(cluster, None, pick)
    if ray is not None:
        if at is not None or log is not None:
            raise InvalidInput("--ray reads the present, so it takes neither --at nor --log")
        from roost_cli.commands import why_ray

        why_ray.why(id, ray, source, json=json)
        return
    if source is not None:
        raise InvalidInput("--cluster needs --ray ADDRESS: a Roost cluster knows its own file")
    from roost_cli.commands import queries

    queries.why(id, at=at, log=log, json=json)


@app.command(cls=PlainHelp)
def tasks(
    id: Id = "",
    state: Annotated[
        list[str] | None,
        Option("--state", metavar="STATE", help="List only these, as in FAILED. Repeatable."),
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="List up to N tasks in each state.")
    ] = None,
    everything: Annotated[
        bool, Option("--all", help="List all that are kept, up to 10,000 in each state.")
    ] = False,
    json: Json = False,
) -> None:
    """Count tasks, and list those that failed, run or ended last.

    ID is of a job, actor, replica, node or task, or is a function's name. Without one, it covers
    every job.
    """
    from roost_cli.commands import queries

    queries.tasks(id, states=state or [], limit=limit, everything=everything, json=json)


@app.command(cls=PlainHelp)
def stack(
    id: Annotated[
        str, Argument(metavar="ID", help="A job, task, function, actor, replica, group or node.")
    ],
    everything: Annotated[bool, Option("--all", help="Include Roost's own calls.")] = False,
    json: Json = False,
) -> None:
    """Show where running work is: its Python stacks, on every node."""
    from roost_cli.commands import queries

    queries.stack(id, everything=everything, json=json)


@app.command(cls=PlainHelp)
def history(
    id: Id = "",
    since: Since = None,
    until: Until = None,
    everything: Annotated[bool, Option("--all", help="Go past the last 100 lines.")] = False,
    log: LogFile = None,
    json: Json = False,
) -> None:
    """Tell what happened, and why.

    ID is of a task, actor, job, group or node. Without one, it tells the cluster's notable events.
    """
    from roost_cli.commands import queries

    queries.history(id, since=since, until=until, log=log, everything=everything, json=json)


@app.command(cls=PlainHelp)
def cost(
    by: Annotated[str, Option(metavar="job|queue|type", help="What the rows are.")] = "job",
    since: Since = None,
    until: Until = None,
    everything: Annotated[bool, Option("--all", help="Go past the 20 dearest rows.")] = False,
    log: LogFile = None,
    json: Json = False,
) -> None:
    """Show who spent what, in money and GPU-hours.

    It covers all the history that is kept, unless --since or --until narrows that. What no work
    held is shown apart, as idle.
    """
    from roost_cli.commands import queries

    queries.cost(by, since=since, until=until, log=log, everything=everything, json=json)


@app.command(cls=PlainHelp)
def export(
    file: Annotated[Path, Argument(metavar="FILE", help="What to write.", readable=False)],
    json: Json = False,
) -> None:
    """Save the cluster's history to a file.

    The file has no code, arguments or environment values. history, status, why and cost read it
    with --log.
    """
    from roost_cli.commands import export

    export.export(file, json=json)
