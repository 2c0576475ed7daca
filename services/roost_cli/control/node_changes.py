"""Describes the nodes that have started, joined or left between one status and the next.

`roost run` also starts this module as a program. It then writes those lines on stderr, beside the
user's script, until its stdin closes.
"""

import contextlib
import os
import sys
import threading
import time
from collections import Counter

from roost.core.model.errors import InvalidInput
from roost.core.model.phrases import counted
from roost.core.model.states import InstanceState
from roost.system.errors import ClusterError
from roost.v1.control_plane_pb2 import GetStatusResponse as Status
from roost_cli.control.client import ControlClient
from roost_cli.output.display import duration, note

_WATCH_POLL_S = 0.3
_ENDING = (InstanceState.STOPPING, InstanceState.ENDED)


class NodeChanges:
    """Turns one status after another into lines about what changed."""

    def __init__(self, known: Status | None = None) -> None:
        """Start from `known`, whose instances are not reported unless they are still starting."""
        instances = known.instances if known else ()
        self._states = {i.id: i.state for i in instances if i.state != InstanceState.LAUNCHING}

    def lines(self, status: Status) -> list[str]:
        """Return a line for each node type and kind of change since the last status."""
        before, self._states = self._states, {i.id: i.state for i in status.instances}
        changes: Counter[tuple[str, str]] = Counter()
        ages: dict[str, float] = {}
        for instance in status.instances:
            was = before.get(instance.id)
            if was is None and instance.state != InstanceState.ENDED:
                changes[instance.type, "starting"] += 1
            if instance.state == InstanceState.RUNNING and was != InstanceState.RUNNING:
                changes[instance.type, "joined"] += 1
                ages[instance.type] = instance.age_s
            elif instance.state in _ENDING and was not in _ENDING:
                verb = (
                    "left" if instance.node_id or was == InstanceState.RUNNING else "did not join"
                )
                cause = instance.detail.removeprefix("it was ")  # A line may be about several.
                changes[instance.type, f"{verb} ({cause})" if cause else verb] += 1
        lines = []
        for (name, change), count in changes.items():
            took = f" after {duration(ages[name])}" if change == "joined" else ""
            lines.append(f"{counted(count, f'{name} node')} {change}{took}")
        return lines


def _watch() -> None:
    """Print plain lines, with no spinner, since a script shares the terminal.

    It ends in silence if the cluster is lost, which the script reports by itself.
    """
    with contextlib.suppress(ClusterError, InvalidInput):
        client = ControlClient.find()
        changes = NodeChanges(client.status())
        while True:
            for line in changes.lines(client.status()):
                note(line)
            time.sleep(_WATCH_POLL_S)


if __name__ == "__main__":
    threading.Thread(target=_watch, daemon=True).start()
    sys.stdin.read()
    os._exit(0)
