"""Records a local cluster's processes in its state directory, and stops them from those records.

The supervisor records the services that it starts, and a service that is run by hand records
itself. Any later command can then find and stop them.
"""

import contextlib
import json
import os
import signal
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

import psutil

from roost.local_cluster.services import RAYLET
from roost.state_dir.folder import StateDir
from roost.system.processes import start_time_s

_FOLDER = "processes"
_POLL_S = 0.005
_KILL_TIMEOUT_S = 5.0


class ProcessRecord(NamedTuple):
    """One process. Its start time tells it from a later process that was given the same pid."""

    role: str
    pid: int
    started_s: float

    @property
    def alive(self) -> bool:
        return start_time_s(self.pid) == self.started_s

    def signal(self, number: int) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def descendants(self) -> list["ProcessRecord"]:
        try:
            children = psutil.Process(self.pid).children(recursive=True) if self.alive else []
        except psutil.Error:
            return []
        return list(filter(None, (identify(self.role, child.pid) for child in children)))


def record(state_dir: StateDir, role: str, pid: int) -> None:
    """Write a record of the process, unless it has already ended."""
    if process := identify(role, pid):
        state_dir.folder(_FOLDER)
        state_dir.write(f"{_FOLDER}/{pid}", json.dumps(process).encode())


def forget(state_dir: StateDir, pid: int) -> None:
    (state_dir.path / _FOLDER / str(pid)).unlink(missing_ok=True)


def running(state_dir: StateDir, *roles: str) -> list[ProcessRecord]:
    """Return the recorded processes that still run: all, or those with these roles.

    The records of processes that have ended are deleted on the way.
    """
    found = []
    for file in (state_dir.path / _FOLDER).glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            process = ProcessRecord(*json.loads(file.read_bytes()))
            if not process.alive:
                file.unlink()
            elif not roles or process.role in roles:
                found.append(process)
    return found


def stop(processes: Collection[ProcessRecord], grace_s: float) -> None:
    """Ask the processes to end, and kill those that still run after `grace_s`."""
    for process in processes:
        if process.role == RAYLET:
            # SIGTERM alone would start a drain.
            process.signal(signal.SIGINT)
        process.signal(signal.SIGTERM)
        # A process that is paused handles no signal until it continues.
        process.signal(signal.SIGCONT)
    wait(processes, grace_s)
    for process in processes:
        process.signal(signal.SIGKILL)
    wait(processes, _KILL_TIMEOUT_S)


def stop_with_descendants(processes: Collection[ProcessRecord], grace_s: float) -> None:
    """Stop the processes, and then kill whatever they had started."""
    # Descendants are found first, as one whose parent has ended cannot be traced to it.
    descendants = [child for process in processes for child in process.descendants()]
    stop(processes, grace_s)
    stop(descendants, grace_s=0)


def wait(processes: Iterable[ProcessRecord], timeout_s: float) -> None:
    """Return once the processes have ended, or the time is up."""
    deadline = time.monotonic() + timeout_s
    for process in processes:
        while process.alive and time.monotonic() < deadline:
            time.sleep(_POLL_S)


def identify(role: str, pid: int) -> ProcessRecord | None:
    """Return a record of the process without writing it, or None if it has ended."""
    started_s = start_time_s(pid)
    return None if started_s is None else ProcessRecord(role, pid, started_s)
