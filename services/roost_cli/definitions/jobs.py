"""Declares the commands about jobs: `submit`, `logs` and `cancel`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from roost_cli.definitions.help import PlainHelp
from roost_cli.definitions.parameters import PASS_THROUGH_ARGUMENTS, JobId, Json

app = typer.Typer()


@app.command(cls=PlainHelp, context_settings=PASS_THROUGH_ARGUMENTS)
def submit(
    command: Annotated[
        list[str], Argument(metavar="COMMAND", help="Put it after --. No shell reads it.")
    ],
    cpu: Annotated[str | None, Option(metavar="N", help="CPUs, such as 0.5.  [default: 0]")] = None,
    gpu: Annotated[str | None, Option(metavar="N", help="Whole GPUs, or a share of one.")] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="Bytes, or as in 8Gi.")] = None,
    resource: Annotated[
        list[str] | None, Option(metavar="NAME=N", help="Any other resource; may be repeated.")
    ] = None,
    name: Annotated[
        str,
        Option(
            "--name", metavar="NAME", help="A name to use in place of its id.", show_default=False
        ),
    ] = "",
    priority: Annotated[int, Option(metavar="N", help="Higher goes first.")] = 0,
    preemptible: Annotated[
        bool,
        Option("--preemptible", help="Let Roost stop it or its work, and run that later."),
    ] = False,
    queue: Annotated[
        str, Option(metavar="NAME", help="The queue of it and all its work.", show_default=False)
    ] = "",
    max_resource: Annotated[
        list[str] | None,
        Option(metavar="NAME=N", help="A cap on it and all the work it starts; may be repeated."),
    ] = None,
    retries: Annotated[
        int, Option(metavar="N", help="How many times to run it again after its node is lost.")
    ] = 0,
    working_dir: Annotated[
        str | None,
        Option(metavar="DIR", help="A folder or zip file to upload, or a URL. It runs in a copy."),
    ] = None,
    env: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="A variable for it and its work; may be repeated."),
    ] = None,
    runtime_env: Annotated[
        Path | None, Option(metavar="FILE", help="Its runtime environment, in YAML or JSON.")
    ] = None,
    as_ray: Annotated[bool, Option("--as-ray", help="Make `import ray` give Roost.")] = False,
    detach: Annotated[bool, Option("--detach", help="Print the job's id and return.")] = False,
    json: Json = False,
) -> None:
    """Run any command as a job.

    It says why the job waits, streams its output, and exits with its status. Ctrl-C cancels it.
    """
    from roost_cli.commands import jobs
    from roost_cli.inputs import runtime_envs

    shape = jobs.job_shape(cpu, gpu, memory, resource or [])
    cap = max_resource or []
    raise typer.Exit(
        jobs.submit(
            command,
            shape,
            name=name,
            priority=priority,
            preemptible=preemptible,
            queue=queue,
            cap=cap,
            retries=retries,
            variables=runtime_envs.variables(env or []),
            runtime_env=runtime_envs.load(runtime_env, working_dir),
            as_ray=as_ray,
            detach=detach,
            json=json,
        )
    )


@app.command(cls=PlainHelp)
def logs(
    id: Annotated[
        str, Argument(metavar="ID", help="An id, the start of one, or a name.", show_default=False)
    ],
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until it ends.")] = False,
    tail: Annotated[
        int | None, Option(min=0, max=10**9, metavar="N", help="Start N lines before the end.")
    ] = None,
    workers: Annotated[
        bool, Option("--workers", help="For a job or a node: only what its workers wrote.")
    ] = False,
    json: Json = False,
) -> None:
    """Show what a job, task, actor, replica or node wrote."""
    from roost_cli.commands import logs

    logs.logs(id, follow=follow, tail=tail, workers=workers, json=json)


@app.command(cls=PlainHelp)
def cancel(id: JobId, json: Json = False) -> None:
    """End a job and all that it owns."""
    from roost_cli.commands import jobs

    jobs.cancel(id, json=json)
