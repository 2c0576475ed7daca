"""The `roost` command: its names and options.

Each command imports its own code only when it is run, which keeps all of them quick to start.
"""

import io
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from roost import __version__
from roost.bus.errors import ClusterError
from roost.bus.home import LOOPBACK
from roost.core.errors import InvalidInput
from roost_cli import service_commands
from roost_cli.inputs.source import Source, optional_source
from roost_cli.output.messages import printable, report_error
from roost_cli.parameters import (
    At,
    File,
    Id,
    JobId,
    Json,
    Local,
    LogFile,
    Pick,
    Port,
    Prices,
    checked_host,
    cluster_option,
)
from roost_cli.signals import exit_status, raise_on_terminate

MAX_GCS_REPLICAS = 9

# Whatever follows the first word that is not an option belongs to the user's program.
_REST_IS_THEIRS = {"allow_interspersed_args": False}

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"roost {__version__}")
        raise typer.Exit


@app.callback()
def roost(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A cluster for Python: work that can run, runs; work that cannot says why."""


@app.command()
def demo(json: Json = False) -> None:
    """Take a short tour on a throw-away cluster."""
    from roost_cli.commands import demo

    demo.tour(json=json)


@app.command()
def check(file: File, prices: Prices = None, pick: Pick = None, json: Json = False) -> None:
    """Show what a cluster file means, and find its mistakes.

    It needs no cluster. It exits 1 if a finding is an error, and 2 if the file cannot be read.
    """
    from roost_cli.commands import check

    raise typer.Exit(check.check(Source(file, prices, pick), json=json))


@app.command()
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
    pick: Pick = None,
    everything: Annotated[bool, Option("--all", help="Cut no list short.")] = False,
    json: Json = False,
) -> None:
    """Show what would launch, at what price, and what would wait.

    It needs no cluster. It exits 1 if work would wait or a finding is an error, and 2 if a file
    cannot be read.
    """
    from roost_cli.commands import plan

    source = Source(file, prices, pick)
    raise typer.Exit(plan.plan(source, workload, everything=everything, json=json))


@app.command(context_settings=_REST_IS_THEIRS)
def run(
    script: Annotated[str, Argument(metavar="SCRIPT", help="A Python script.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="ARG", help="Passed to it as they are.")
    ] = None,
    file: Annotated[
        Path | None, cluster_option("Use a throw-away local cluster with these node types.")
    ] = None,
    as_ray: Annotated[
        bool, Option("--as-ray", help="Make `import ray` give Roost, in workers too.")
    ] = False,
    prices: Prices = None,
    pick: Pick = None,
) -> None:
    """Run a Python script, and exit with its status."""
    from roost_cli.commands import run

    source = optional_source(file, prices, pick)
    raise typer.Exit(run.run(script, arguments or [], source=source, as_ray=as_ray))


@app.command()
def up(
    file: File,
    local: Local = False,
    prices: Prices = None,
    pick: Pick = None,
    gcs_replicas: Annotated[
        int, Option(min=1, max=MAX_GCS_REPLICAS, metavar="N", help="One leads; the rest stand by.")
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
    port: Port = 0,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask before spending money.")] = False,
    tls: Annotated[
        bool, Option("--tls", help="Encrypt gRPC, with a new certificate if none is set.")
    ] = False,
    dashboard: Annotated[
        bool, Option("--dashboard/--no-dashboard", help="Start the dashboard, and print its link.")
    ] = True,
    dashboard_port: Port = 0,
    json: Json = False,
) -> None:
    """Start a cluster, and leave it running."""
    from roost_cli.commands import cluster

    if dashboard_port and not dashboard:
        raise InvalidInput("--no-dashboard starts none, so drop --dashboard-port")
    serving = cluster.Serving(gcs_replicas, host, port, tls, dashboard_port if dashboard else None)
    cluster.up(Source(file, prices, pick), serving, rehearse=local, yes=yes, json=json)


@app.command()
def down(json: Json = False) -> None:
    """Stop the cluster and every instance that it launched."""
    from roost_cli.commands import cluster

    cluster.down(json=json)


@app.command()
def apply(file: File, prices: Prices = None, pick: Pick = None, json: Json = False) -> None:
    """Change the running cluster's node types, limits and applications."""
    from roost_cli.commands import cluster

    cluster.apply(Source(file, prices, pick), json=json)


@app.command()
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


@app.command()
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
    from roost_cli.commands import state

    state.status(at=at, log=log, everything=everything, watch=watch, json=json)


@app.command()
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
    """Say why work waits, and what would fix it."""
    source = optional_source(cluster, None, pick)
    if ray is not None:
        if at is not None or log is not None:
            raise InvalidInput("--ray reads the present, so it takes neither --at nor --log")
        from roost_cli.commands import why_ray

        why_ray.why(id, ray, source, json=json)
        return
    if source is not None:
        raise InvalidInput("--cluster needs --ray ADDRESS: a Roost cluster knows its own file")
    from roost_cli.commands import state

    state.why(id, at=at, log=log, json=json)


@app.command()
def history(
    id: Id = "",
    since: Annotated[
        str | None,
        Option(metavar="TIME", help="As in 23:10, 2026-03-01T23:10Z, or 8h for 8 h ago."),
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="In the same forms.")] = None,
    everything: Annotated[bool, Option("--all", help="Go past the last 100 lines.")] = False,
    log: LogFile = None,
    json: Json = False,
) -> None:
    """Tell what happened to a task, actor, job, group or node, and why.

    Without an ID, it tells the cluster's notable events.
    """
    from roost_cli.commands import state

    state.history(id, since=since, until=until, log=log, everything=everything, json=json)


@app.command()
def export(
    file: Annotated[Path, Argument(metavar="FILE", help="What to write.", readable=False)],
    json: Json = False,
) -> None:
    """Save the history, with no code, arguments or environment values.

    history, status and why read the file with --log.
    """
    from roost_cli.commands import export

    export.export(file, json=json)


@app.command(context_settings=_REST_IS_THEIRS)
def submit(
    command: Annotated[
        list[str], Argument(metavar="COMMAND", help="Put it after --. No shell reads it.")
    ],
    cpu: Annotated[str | None, Option(metavar="N", help="CPUs; may be a fraction.")] = None,
    gpu: Annotated[str | None, Option(metavar="N", help="Whole GPUs, or a share of one.")] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="Bytes, or as in 8Gi.")] = None,
    resource: Annotated[
        list[str] | None, Option(metavar="NAME=N", help="Any other resource; may be repeated.")
    ] = None,
    name: Annotated[
        str,
        Option("--name", metavar="NAME", help="Works wherever its id does.", show_default=False),
    ] = "",
    priority: Annotated[int, Option(metavar="N", help="Higher goes first.")] = 0,
    max_resource: Annotated[
        list[str] | None,
        Option(metavar="NAME=N", help="A cap on it and all the work it starts; may be repeated."),
    ] = None,
    detach: Annotated[bool, Option("--detach", help="Print the job's id and return.")] = False,
    json: Json = False,
) -> None:
    """Run any command as a job.

    It says why the job waits, streams its output, and exits with its status. Ctrl-C cancels it.
    """
    from roost_cli.commands import jobs

    shape = jobs.job_shape(cpu, gpu, memory, resource or [])
    cap = max_resource or []
    raise typer.Exit(
        jobs.submit(command, shape, name=name, priority=priority, cap=cap, detach=detach, json=json)
    )


@app.command()
def logs(
    id: JobId,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
    json: Json = False,
) -> None:
    """Show what a submitted job wrote."""
    from roost_cli.commands import jobs

    jobs.logs(id, follow=follow, json=json)


@app.command()
def cancel(id: JobId, json: Json = False) -> None:
    """End a job and all that it owns."""
    from roost_cli.commands import jobs

    jobs.cancel(id, json=json)


serve = typer.Typer(no_args_is_help=True, help="Look at Serve's applications.")


@serve.command("status")
def serve_status(json: Json = False) -> None:
    """Show each application and deployment, and why any is not running."""
    from roost_cli.commands import serve

    serve.status(json=json)


app.add_typer(serve, name="serve")
app.add_typer(service_commands.app)


def main() -> None:
    """Exits 2 for input that cannot be used, and 1 for a cluster that cannot do as asked."""
    raise_on_terminate()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="roost")
    except (ClusterError, InvalidInput) as error:
        report_error(str(error))
        sys.exit(2 if isinstance(error, InvalidInput) else 1)
    except UnicodeEncodeError as error:
        report_error(f"{printable(ascii(error.object))} is not {error.encoding} text")
        sys.exit(2)
    except OSError as error:
        report_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(exit_status(-signal.SIGINT))
