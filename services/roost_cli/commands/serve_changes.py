"""`roost serve run`, `deploy`, `delete` and `shutdown` change what Serve runs."""

import os
import sys

from roost.core.model.phrases import listed
from roost.system.errors import ClusterError
from roost_cli.control import applications
from roost_cli.control.client import ControlClient
from roost_cli.inputs.serve_target import ServeTarget
from roost_cli.output.display import show, text
from roost_cli.output.messages import print_json, report_error
from roost_cli.pages import status_page


def run(target: ServeTarget, blocking: bool) -> None:
    """Become the driver that runs the applications. Only a blocking one may start a cluster."""
    address = None
    if not blocking:
        client = ControlClient.find()
        address = client.address
        client.close()
    applications.become_driver(target, address, blocking)


def deploy(target: ServeTarget, *, json: bool) -> int:
    """Hand the applications to Serve. Return 1 if it refused any, or the proxy's options."""
    client = ControlClient.find()
    # A cluster that does not answer is reported as by any other command.
    client.status()
    outcome, problems = applications.hand_over(
        target, client.address, os.environ, "roost serve deploy"
    )
    for problem in problems:
        report_error(problem)
    if json:
        print_json(outcome._asdict())
    elif lines := list(outcome.lines()):
        show(*map(text, lines))
    return 1 if problems else 0


def delete(name: str, *, json: bool) -> None:
    from roost import serve

    with applications.as_driver(ControlClient.find().address, "delete"):
        if name not in (names := list(serve.status().applications)):
            others = f"Serve has {listed(names)}" if names else "none is deployed"
            raise ClusterError(f"there is no application {name}: {others}")
        serve.delete(name)
    if json:
        print_json({"deleted": [name]})
    else:
        show(text(f"Deleted {name}."))


def shutdown(*, yes: bool, json: bool) -> None:
    client, names = ControlClient.find(), []
    if runs := status_page.serve_runs(client.status()):
        from roost import serve

        with applications.as_driver(client.address, "shutdown"):
            if (names := list(serve.status().applications)) and not yes:
                _confirm(f"Delete {listed(names)} at {client.address}?")
            serve.shutdown()
    if json:
        print_json({"stopped": runs, "deleted": names})
    elif names:
        show(text(f"Deleted {listed(names)}, and stopped Serve."))
    else:
        show("Stopped Serve." if runs else "Serve is not running.")


def _confirm(question: str) -> None:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline() if sys.stdin else ""):
        print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        raise ClusterError("nothing was deleted: answer y, or give --yes")
