"""Declares the commands under `roost serve`."""

import typer

from roost_cli.definitions.help import PlainHelp
from roost_cli.definitions.parameters import (
    Json,
)

app = typer.Typer(no_args_is_help=True, help="Look at Serve's applications.")


@app.command("status", cls=PlainHelp)
def serve_status(json: Json = False) -> None:
    """Show each application and deployment, and why any is not running."""
    from roost_cli.commands import serve

    serve.status(json=json)
