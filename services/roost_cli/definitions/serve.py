"""Declares the commands under `roost serve`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from roost_cli.definitions.help import PlainHelp
from roost_cli.definitions.parameters import Json

app = typer.Typer(no_args_is_help=True, help="Deploy, inspect and delete Serve's applications.")

Target = Annotated[
    str,
    Argument(metavar="TARGET", help="Serve's config file, or an import path such as module:app."),
]
Arguments = Annotated[
    list[str] | None,
    Argument(
        metavar="[KEY=VALUE]...",
        help="For an import path's function that builds the application.",
        show_default=False,
    ),
]
Name = Annotated[
    str | None, Option("--name", metavar="NAME", help="The application's name.  [default: default]")
]
RoutePrefix = Annotated[
    str | None, Option(metavar="PREFIX", help="The HTTP paths that it answers.  [default: /]")
]
RuntimeEnv = Annotated[
    Path | None, Option(metavar="FILE", help="Its runtime_env, in YAML.", readable=False)
]
RuntimeEnvJson = Annotated[str | None, Option(metavar="JSON", help="Its runtime_env, as JSON.")]
WorkingDir = Annotated[
    str | None, Option(metavar="DIR", help="Its working_dir: a folder, or a zip file's URL.")
]
AppDir = Annotated[
    Path | None,
    Option("--app-dir", "-d", metavar="DIR", help="The folder to import from.", readable=False),
]


@app.command("run", cls=PlainHelp)
def serve_run(
    target: Target,
    arguments: Arguments = None,
    name: Name = None,
    route_prefix: RoutePrefix = None,
    runtime_env: RuntimeEnv = None,
    runtime_env_json: RuntimeEnvJson = None,
    working_dir: WorkingDir = None,
    app_dir: AppDir = None,
    blocking: Annotated[
        bool, Option("--blocking/--non-blocking", help="Stay, or return once they run.")
    ] = True,
) -> None:
    """Run applications and show their output, until Ctrl-C.

    Ctrl-C deletes them. If no cluster runs, it starts one that ends with the command.
    """
    from roost_cli.commands import serve_changes
    from roost_cli.inputs import serve_target

    options = serve_target.TargetOptions(
        name, route_prefix, runtime_env, runtime_env_json, working_dir
    )
    serve_changes.run(serve_target.load(target, arguments or [], options, app_dir), blocking)


@app.command("deploy", cls=PlainHelp)
def serve_deploy(
    target: Target,
    arguments: Arguments = None,
    name: Name = None,
    route_prefix: RoutePrefix = None,
    runtime_env: RuntimeEnv = None,
    runtime_env_json: RuntimeEnvJson = None,
    working_dir: WorkingDir = None,
    app_dir: AppDir = None,
    json: Json = False,
) -> None:
    """Hand applications to the cluster, without waiting.

    They replace all that came from an earlier config file or deploy.
    """
    from roost_cli.commands import serve_changes
    from roost_cli.inputs import serve_target

    options = serve_target.TargetOptions(
        name, route_prefix, runtime_env, runtime_env_json, working_dir
    )
    loaded = serve_target.load(target, arguments or [], options, app_dir)
    raise typer.Exit(serve_changes.deploy(loaded, json=json))


@app.command("status", cls=PlainHelp)
def serve_status(json: Json = False) -> None:
    """Show each application and deployment, and why any is not running."""
    from roost_cli.commands import serve

    serve.status(json=json)


@app.command("delete", cls=PlainHelp)
def serve_delete(
    name: Annotated[str, Argument(metavar="NAME", help="The application's name.")],
    json: Json = False,
) -> None:
    """Delete an application, once its requests have ended."""
    from roost_cli.commands import serve_changes

    serve_changes.delete(name, json=json)


@app.command("shutdown", cls=PlainHelp)
def serve_shutdown(
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    json: Json = False,
) -> None:
    """Delete every application, and stop Serve."""
    from roost_cli.commands import serve_changes

    serve_changes.shutdown(yes=yes, json=json)
