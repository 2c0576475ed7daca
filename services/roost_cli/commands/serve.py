"""`roost serve status` shows Serve's applications, and why any is not running.

The GCS knows nothing of Serve, so the command joins as a driver and asks Serve's controller.
"""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from roost_cli.control import applications
from roost_cli.control.client import ControlClient
from roost_cli.output.display import Cell, labelled, reason_title, show, state, table, text
from roost_cli.output.messages import print_json
from roost_cli.pages import status_page

# For each of Serve's statuses, the state or outlook whose colour it is shown in.
_STYLE_OF = {
    "HEALTHY": "RUNNING",
    **dict.fromkeys(("DEPLOYING", "UPDATING", "UPSCALING", "DOWNSCALING"), "coming"),
    **dict.fromkeys(("DEPLOY_FAILED", "UNHEALTHY"), "FAILED"),
}


def status(*, json: bool) -> None:
    client = ControlClient.find()
    content: dict[str, Any] = {"url": None, "proxy_problem": "", "applications": {}}
    if status_page.serve_runs(client.status()):
        from roost.serve._client.overview import overview

        with applications.as_driver(client.address, "status"):
            content = overview()
    if json:
        print_json(content)
    elif content["applications"]:
        show(*_page(content))
    else:
        show("No application is deployed.")


def _page(content: dict[str, Any]) -> Iterator[RenderableType]:
    """Yield the proxy's URL, the table of applications, and then each one's problems."""
    if content["url"]:
        yield text(f"Serving HTTP at {content['url']}")
    else:
        yield text(f"No HTTP is served. {content['proxy_problem']}", "yellow")
    headings = "APPLICATION", "ROUTE", "STATUS", "DEPLOYMENT", "STATUS", "REPLICAS"
    rows = (row for pair in content["applications"].items() for row in _rows(*pair))
    yield from ("", table(headings, rows, free=("APPLICATION", "ROUTE", "DEPLOYMENT", "REPLICAS")))
    for name, application in content["applications"].items():
        parts = {f"{name}/{key}": each for key, each in application["deployments"].items()}
        # An application's message repeats that of a deployment which has failed.
        repeats = any(
            p["message"] and p["message"] in application["message"] for p in parts.values()
        )
        own = application | {"message": ""} if repeats else application
        for subject, part in {name: own, **parts}.items():
            yield from _problems(subject, part)


def _rows(name: str, application: dict[str, Any]) -> Iterator[list[Cell]]:
    first: list[Cell] = [name, application["route_prefix"] or "", _state(application)]
    if not application["deployments"]:
        yield first
    for key, deployment in application["deployments"].items():
        counts = deployment["replica_states"].items()
        replicas = ", ".join(f"{count:,} {condition.lower()}" for condition, count in counts)
        yield [*first, key, _state(deployment), replicas or "none"]
        first = ["", "", ""]


def _problems(subject: str, part: dict[str, Any]) -> Iterator[RenderableType]:
    """Yield why an application or deployment waits, or else its message if it has one."""
    if part["message"] and not part["waiting"]:
        yield from ("", Text.assemble(_state(part), ": ", text(subject, "bold")))
        yield from (text(f"  {line}") for line in part["message"].splitlines())
    for reason in {each["reason"]: each for each in part["waiting"]}.values():
        title = reason_title(reason["reason"], reason["outlook"], text(subject, "bold"))
        yield from ("", labelled(title, {"why": reason["detail"], "fix": reason["fix"]}))


def _state(part: dict[str, Any]) -> Text:
    return state(part["status"], _STYLE_OF.get(part["status"], ""))
