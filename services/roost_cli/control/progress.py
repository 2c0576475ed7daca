"""Telling the user about nodes as they come and go.

Run as a program, it does so on stderr until its stdin closes.
"""

import contextlib
import os
import sys
import threading
import time
from collections import Counter

from roost.core.model.errors import InvalidInput
from roost.core.model.phrases import counted
from roost.local_cluster import services
from roost.system.errors import ClusterError
from roost.v1.control_plane_pb2 import GetStatusResponse as Status
from roost_cli.control.client import ControlClient
from roost_cli.local.lifecycle import LocalCluster
from roost_cli.output import status_page
from roost_cli.output.display import duration, note, spinner
from roost_supervisor.supervisor import START_TIMEOUT_S

POLL_S = 0.1
_WATCH_POLL_S = 0.3


class WorkersFailed(ClusterError):
    """The cluster runs, but its minimum workers did not start."""


class NodeNews:
    """Turns one status after another into lines about what changed."""

    def __init__(self, known: Status | None = None) -> None:
        """What is `known` is no news, unless it is still starting."""
        instances = known.instances if known else ()
        self._states = {i.id: i.state for i in instances if i.state != "LAUNCHING"}

    def lines(self, status: Status) -> list[str]:
        before, self._states = self._states, {i.id: i.state for i in status.instances}
        changes: Counter[tuple[str, str]] = Counter()
        ages: dict[str, float] = {}
        for instance in status.instances:
            was = before.get(instance.id)
            if was is None and instance.state != "ENDED":
                changes[instance.type, "starting"] += 1
            if instance.state == "RUNNING" and was != "RUNNING":
                changes[instance.type, "joined"] += 1
                ages[instance.type] = instance.age_s
            elif instance.state in ("STOPPING", "ENDED") and was not in ("STOPPING", "ENDED"):
                verb = "left" if instance.node_id or was == "RUNNING" else "did not join"
                cause = instance.detail.removeprefix("it was ")  # A line may be about several.
                changes[instance.type, f"{verb} ({cause})" if cause else verb] += 1
        return [
            f"{counted(count, f'{name} node')} {change}"
            + (f" after {duration(ages[name])}" if change == "joined" else "")
            for (name, change), count in changes.items()
        ]


def wait_for_workers(
    cluster: LocalCluster,
    client: ControlClient,
    gcs_replicas: int = 1,
    quiet: bool = False,
    queued: bool = False,
) -> Status:
    """Until every service answers and every type has its minimum. Each launch has a deadline.

    A minimum that is `queued` may wait for hours, so it is enough to hear what holds it up.
    """
    news = NodeNews(client.status() if cluster.resumed else None)
    last_sign_of_life = time.monotonic()
    with spinner("Waiting for the autoscaler") as say:
        while True:
            try:
                status = client.status()
            finally:
                cluster.check()  # A service's own words say more than a failed call does.
            for line in [] if quiet else news.lines(status):
                note(line)
            running, roles = status_page.workers(status), Counter(s.role for s in status.services)
            short = [t for t in status.node_types if running[t.name] < t.min_workers]
            if queued and (delays := _delays(status)):
                short = [t for t in short if t.name not in delays]
            if not short and roles[services.AUTOSCALER] and roles[services.GCS] >= gcs_replicas:
                return status
            for node_type in short:
                if node_type.launch_error:
                    raise WorkersFailed(
                        f"the {node_type.name} nodes did not start: {node_type.launch_error}"
                    )
            if any(instance.state == "LAUNCHING" for instance in status.instances):
                last_sign_of_life = time.monotonic()
                counts = (f"{running[t.name]} of {t.min_workers} {t.name}" for t in short)
                delay = "".join(f" ({each})" for each in list(_delays(status).values())[:1])
                say(f"Waiting for workers: {', '.join(counts)}{delay}")
            elif time.monotonic() - last_sign_of_life > START_TIMEOUT_S:
                raise WorkersFailed(f"the autoscaler has done nothing for {START_TIMEOUT_S:.0f} s")
            time.sleep(POLL_S)


def _delays(status: Status) -> dict[str, str]:
    """By node type, what holds up an instance's start."""
    return {i.type: i.detail for i in status.instances if i.state == "LAUNCHING" and i.detail}


def readiness(status: Status) -> str:
    delay = next(iter(_delays(status).values()), "")
    return f"Started, but a worker waits: {delay}." if delay else "Ready."


def _watch() -> None:
    """Plain lines, as a script shares the terminal. It has its own errors for a lost cluster."""
    with contextlib.suppress(ClusterError, InvalidInput):
        client = ControlClient.find()
        news = NodeNews(client.status())
        while True:
            for line in news.lines(client.status()):
                note(line)
            time.sleep(_WATCH_POLL_S)


if __name__ == "__main__":
    threading.Thread(target=_watch, daemon=True).start()
    sys.stdin.read()
    os._exit(0)
