"""Declares the commands that read a cluster file, or start, change or stop a cluster."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from roost.core.model.errors import InvalidInput
from roost.state_dir.folder import LOOPBACK
from roost_cli.definitions.help import PlainHelp
from roost_cli.definitions.parameters import (
    PASS_THROUGH_ARGUMENTS,
    File,
    Json,
    Local,
    Pick,
    Prices,
    Queues,
    checked_host,
    cluster_option,
    port_option,
)
from roost_cli.inputs.source import ClusterSource, optional_source

MAX_GCS_REPLICAS = 9

app = typer.Typer()


@app.command(cls=PlainHelp)
def demo(json: Json = False) -> None:
    """Take a short tour on a throw-away cluster."""
    from roost_cli.commands import demo

    demo.tour(json=json)


@app.command(cls=PlainHelp)
def check(
    file: File, prices: Prices = None, queues: Queues = None, pick: Pick = None, json: Json = False
) -> None:
    """Show what a cluster file means, and find its mistakes.

    It needs no cluster. It exits 1 if a finding is an error, and 2 if the file cannot be read.
    """
    from roost_cli.commands import check

    raise typer.Exit(check.check(ClusterSource(file, prices, pick, queues), json=json))


@app.command(cls=PlainHelp)
def plan(
    file: File,
    workload: Annotated[
        Path | None,
        Argument(
            metavar="WORKLOAD",
            help="Tasks and groups. Without it: the file's own work, or else its minimum.",
            readable=False,
        ),
    ] = None,
    prices: Prices = None,
    queues: Queues = None,
    pick: Pick = None,
    everything: Annotated[bool, Option("--all", help="Cut no list short.")] = False,
    json: Json = False,
) -> None:
    """Show what would launch, at what price, and what would wait.

    It needs no cluster. It exits 1 if work would wait or a finding is an error, and 2 if a file
    cannot be read.
    """
    from roost_cli.commands import plan

    source = ClusterSource(file, prices, pick, queues)
    raise typer.Exit(plan.plan(source, workload, everything=everything, json=json))


@app.command(cls=PlainHelp)
def simulate(
    file: File,
    workload: Annotated[
        Path,
        Argument(
            metavar="WORKLOAD",
            help="Tasks and groups with their times, or what `roost export` wrote.",
            readable=False,
        ),
    ],
    prices: Prices = None,
    queues: Queues = None,
    queue: Annotated[
        list[str] | None,
        Option(metavar="JOB=QUEUE", help="Run the jobs that match JOB in this queue."),
    ] = None,
    pick: Pick = None,
    everything: Annotated[bool, Option("--all", help="Cut no list short.")] = False,
    json: Json = False,
) -> None:
    """Show a workload's waits, bill and use over virtual time.

    It needs no cluster. Given an export, it runs that work again on the cluster in FILE, and shows
    the result beside what really happened.
    """
    from roost_cli.commands import simulate

    source = ClusterSource(file, prices, pick, queues)
    simulate.simulate(source, workload, queue or [], everything=everything, json=json)


@app.command(cls=PlainHelp, context_settings=PASS_THROUGH_ARGUMENTS)
def run(
    script: Annotated[str, Argument(metavar="SCRIPT", help="A Python script.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="ARG", help="Passed to the script as they are.")
    ] = None,
    file: Annotated[
        Path | None, cluster_option("Use a throw-away local cluster with these node types.")
    ] = None,
    as_ray: Annotated[
        bool, Option("--as-ray", help="Make `import ray` give Roost, in workers too.")
    ] = False,
    is_module: Annotated[
        bool, Option("-m", help="SCRIPT names a module, as with `python -m`.")
    ] = False,
    prices: Prices = None,
    queues: Queues = None,
    pick: Pick = None,
) -> None:
    """Run a Python script, and exit with its status.

    Without --cluster, its init() joins the running cluster, or starts one if there is none.
    """
    from roost_cli.commands import run

    source = optional_source(file, prices, pick, queues)
    raise typer.Exit(
        run.run(script, arguments or [], source=source, as_ray=as_ray, is_module=is_module)
    )


@app.command(cls=PlainHelp)
def up(
    file: File,
    local: Local = False,
    prices: Prices = None,
    queues: Queues = None,
    pick: Pick = None,
    gcs_replicas: Annotated[
        int,
        Option(
            min=1,
            max=MAX_GCS_REPLICAS,
            metavar="N",
            help="GCS processes: one leads, and the rest stand by.",
        ),
    ] = 1,
    host: Annotated[
        str | None,
        Option(
            "--host",
            metavar="HOST",
            callback=checked_host,
            help=f"The address to listen on, and that nodes reach.  [default: {LOOPBACK}]",
        ),
    ] = None,
    port: Annotated[int, port_option("The head's port.")] = 0,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask before spending money.")] = False,
    tls: Annotated[
        bool | None,
        Option(
            "--tls/--no-tls",
            help="Encrypt the cluster's traffic, as by default beyond loopback, or do not.",
            show_default=False,
        ),
    ] = None,
    dashboard: Annotated[
        bool,
        Option(
            "--dashboard/--no-dashboard",
            help="Start the dashboard, as by default, or do not.",
            show_default=False,
        ),
    ] = True,
    dashboard_port: Annotated[int, port_option("The dashboard's port.")] = 0,
    json: Json = False,
) -> None:
    """Start a cluster, and leave it running.

    It returns once the minimum workers have joined. It resumes a cluster that was stopped, by
    `roost stop` or a reboot.
    """
    from roost_cli.commands import up

    if dashboard_port and not dashboard:
        raise InvalidInput("--no-dashboard starts none, so drop --dashboard-port")
    up.up(
        ClusterSource(file, prices, pick, queues),
        gcs_replicas=gcs_replicas,
        host=host,
        port=port,
        tls=tls,
        dashboard_port=dashboard_port if dashboard else None,
        rehearse=local,
        yes=yes,
        json=json,
    )


@app.command(cls=PlainHelp)
def invite(json: Json = False) -> None:
    """Print the commands that join other machines.

    One adds a node, and one runs a driver. Both hold the cluster's token.
    """
    from roost_cli.local import joining

    joining.invite(json)


@app.command(cls=PlainHelp)
def stop(
    _force: Annotated[
        bool,
        Option(
            "--force", "-f", help="As for `ray stop`, and implied: what does not end is killed."
        ),
    ] = False,
    json: Json = False,
) -> None:
    """Stop the cluster and its instances, and keep its state.

    The next `roost up` resumes it. Unlike `ray stop`, it stops only the cluster that was started
    under ROOST_HOME. To end one job, use `roost cancel`.
    """
    from roost_cli.commands import stop

    stop.stop(json=json)


@app.command(cls=PlainHelp)
def down(json: Json = False) -> None:
    """Stop the cluster and its instances, and delete its state.

    That includes its history, which `roost export` can save first. `roost stop` keeps it all.
    """
    from roost_cli.commands import down

    down.down(json=json)


@app.command(cls=PlainHelp)
def apply(
    file: File, prices: Prices = None, queues: Queues = None, pick: Pick = None, json: Json = False
) -> None:
    """Change the running cluster to match a file.

    It replaces the node types, limits, prices, queues and applications, and submits a new RayJob.
    """
    from roost_cli.commands import apply

    apply.apply(ClusterSource(file, prices, pick, queues), json=json)


@app.command(cls=PlainHelp)
def drain(
    node: Annotated[
        str, Argument(metavar="NODE", help="Its id, the start of that, or its instance's id.")
    ],
    deadline: Annotated[
        str | None, Option(metavar="SECONDS", help="End the work that still runs after this long.")
    ] = None,
    detach: Annotated[bool, Option("--detach", help="Do not wait until it has left.")] = False,
    json: Json = False,
) -> None:
    """Move a node's objects, wait for its work, and remove it."""
    from roost_cli.commands import drain

    drain.drain(node, deadline, detach=detach, json=json)
