"""Finds the descendants of processes, for those who measure or inspect a worker with its children.

It only reads. psutil is imported late, as it would slow down every raylet's start.
"""

import contextlib
from collections import defaultdict


class ProcessTable:
    """Which process is whose parent on this machine, as of the last `refresh`."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self.children: dict[int, list[int]] = {}

    def refresh(self) -> None:
        """Read the table again. Only processes that are new or have lost a parent are looked at."""
        import psutil

        live = set(psutil.pids())
        parents = {
            pid: parent
            for pid, parent in self._parents.items()
            if pid in live and (parent in live or not parent)
        }
        for pid in live - parents.keys():
            with contextlib.suppress(psutil.Error):
                parents[pid] = psutil.Process(pid).ppid()
        children = defaultdict(list)
        for pid in sorted(parents):
            children[parents[pid]].append(pid)
        self._parents, self.children = parents, dict(children)

    def tree(self, pid: int) -> list[int]:
        """Return a process and all its descendants, each after its parent."""
        tree = [pid]
        # The list grows as it is read, and so reaches every generation.
        for member in tree:
            tree += (child for child in self.children.get(member, ()) if child != pid)
        return tree
