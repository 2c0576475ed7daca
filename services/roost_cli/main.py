"""The `roost` command: its entry point, and how an error becomes an exit status."""

import atexit
import gc
import signal
import sys
from typing import Annotated

import typer
from typer import Option

from roost import __version__
from roost.core.model.errors import InvalidInput
from roost.system.errors import ClusterError
from roost_cli.definitions import clusters, jobs, queries, serve, services
from roost_cli.output.messages import report_error
from roost_cli.output.streams import guard_streams
from roost_cli.signals import exit_status, raise_on_terminate

_GC_THRESHOLD = 200_000

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    no_args_is_help=True,
    epilog="To start, try `roost demo`. `roost COMMAND --help` tells more of each command.",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(clusters.app)
app.add_typer(queries.app)
app.add_typer(jobs.app)
app.add_typer(serve.app, name="serve")
app.add_typer(services.app)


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
    """A cluster for Python: work that can run, runs; work that cannot says why.

    Commands go to the cluster at ROOST_ADDRESS, with ROOST_TOKEN, or else to the one that was
    started under ROOST_HOME.
    """


def main() -> None:
    """Run the command, and turn an error into one line and an exit status.

    The status is 2 for input that cannot be used, and 1 for a cluster that cannot do as asked.
    """
    raise_on_terminate()
    # A command is mostly imports, which make no garbage: look for it seldom, and not at the exit.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    guard_streams()
    try:
        app(prog_name="roost")
    except (ClusterError, InvalidInput) as error:
        report_error(str(error))
        sys.exit(2 if isinstance(error, InvalidInput) else 1)
    except UnicodeEncodeError as error:
        report_error(f"{error.object!a} is not {error.encoding} text")
        sys.exit(2)
    except OSError as error:
        report_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(exit_status(-signal.SIGINT))
