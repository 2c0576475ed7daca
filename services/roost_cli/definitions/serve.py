"""Declares the commands under `roost serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from roost._unsupported import nearest_way, refusal
from roost.core.model.errors import InvalidInput
from roost_cli.definitions.help import PlainHelp
from roost_cli.definitions.parameters import Json


def _refuse_if_only_rays(word: str) -> None:
    """Raise InvalidInput for a command or an option that only Ray's `serve` has."""
    if nearest_way(key := f"serve {word.partition('=')[0]}") and "." not in key:
        raise InvalidInput(refusal(key))


class _ServeGroup(TyperGroup):
    """`roost serve`, which says what takes the place of a command that it lacks."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        _refuse_if_only_rays(args[0])
        return super().resolve_command(ctx, args)


class _ServeCommand(PlainHelp):
    """A command that says what takes the place of an option that it lacks."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for word in args:
            if word.startswith("-"):
                _refuse_if_only_rays(word)
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_ServeGroup, no_args_is_help=True, help="Deploy, inspect and delete Serve's applications."
)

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


@app.command("run", cls=_ServeCommand)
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


@app.command("deploy", cls=_ServeCommand)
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


@app.command("status", cls=_ServeCommand)
def serve_status(json: Json = False) -> None:
    """Show each application and deployment, and why any is not running."""
    from roost_cli.commands import serve

    serve.status(json=json)


@app.command("delete", cls=_ServeCommand)
def serve_delete(
    name: Annotated[str, Argument(metavar="NAME", help="The application's name.")],
    json: Json = False,
) -> None:
    """Delete an application, once its requests have ended."""
    from roost_cli.commands import serve_changes

    serve_changes.delete(name, json=json)


@app.command("shutdown", cls=_ServeCommand)
def serve_shutdown(
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    json: Json = False,
) -> None:
    """Delete every application, and stop Serve."""
    from roost_cli.commands import serve_changes

    serve_changes.shutdown(yes=yes, json=json)
