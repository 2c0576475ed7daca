"""Sample logs for the tests of history, made on a virtual cluster.

`python -m tests.support.sample_history FILE` exports the log of `night`, to make a new fixture.
"""

import sys
from copy import deepcopy
from pathlib import Path

from roost.core.snapshot import capture, restore
from roost.core.state.cluster import State
from roost.history.export_file import export
from roost.store.log import LOG_FORMAT
from tests.scenarios.commands import Commands

START_MS = 1_772_406_000_000


class VirtualLog:
    """A virtual cluster's log, in the form that `roost.history` reads.

    If the cluster has a snapshot, the batches before it count as trimmed.
    """

    def __init__(self, cluster):
        self.cluster, self.base = cluster, cluster.snapshot
        self.first_ms = (self.base or cluster.log[0]).time_ms
        self.last_ms = cluster.now_ms

    def start(self, by_ms):
        return restore(self.base) if self.base else State()

    def batches(self, after):
        for batch in map(deepcopy, self.cluster.log[after:]):
            batch.format = LOG_FORMAT
            yield batch

    def export(self, path):
        path.write_bytes(b"".join(export(self)))
        return path


def cluster_of(**types):
    """Return a virtual cluster with these node types, with its clock at START_MS."""
    commands = Commands()
    commands.up(types)
    commands.cluster.now_ms = START_MS
    return commands.cluster


def night():
    """Return the log of an eventful 50 s, with its first 20 s trimmed.

    The task `huge` waits throughout. The group `ring` loses a node, and the launches that would
    replace it fail.
    """
    cluster = cluster_of(w={"resources": {"CPU": 2}, "max_workers": 2})
    cluster.tasks("huge", {"CPU": 64})
    cluster.tasks("early", {"CPU": 1}, takes=2)
    cluster.wait(20)
    cluster.snapshot = capture(cluster.state)
    cluster.wait(1)
    cluster.group("ring", [{"CPU": 2}] * 2, strategy="STRICT_SPREAD")
    cluster.actor("phoenix", {"CPU": 1}, inside="ring", bundle=1, restarts=1)
    cluster.wait(19)
    cluster.provider.refuses["w"] = "MARK: no such image"
    cluster.crash(cluster.state.actors.live["phoenix"].node_id)
    cluster.wait(10)
    return VirtualLog(cluster)


if __name__ == "__main__":
    night().export(Path(sys.argv[1]))
