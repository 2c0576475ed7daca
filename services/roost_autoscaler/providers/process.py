"""Nodes as raylet processes on this machine, with the resources that their type declares."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from roost.core.autoscale.reconcile import Presence, Sighting
from roost.core.model.spec import ClusterSpec
from roost.internal.causes_pb2 import Cause
from roost.system.failure_summary import last_words, tail_of
from roost.system.processes import start_time_s
from roost_autoscaler.providers.interface import (
    LaunchRequest,
    Provider,
    ProviderContext,
    ProviderError,
)

# SIGTERM alone would start a drain. A raylet that is still starting may ignore SIGINT.
STOP_AT_ONCE = (signal.SIGINT, signal.SIGTERM)
STOP_GRACE_S = 3.0
ENDED_LOGS_KEPT = 100
_LOGS = "logs"
# Not every OSError: a moment without file descriptors must not read as the end of each instance.
_BAD_RECORD = (
    *(FileNotFoundError, IsADirectoryError, PermissionError),
    *(ValueError, KeyError, TypeError),
)
# Becomes the command that follows it once it reads a byte, and exits if its parent ends first.
_AFTER_GO_AHEAD = (
    *(sys.executable, "-I", "-S", "-c"),
    "import os, sys; os.read(0, 1) and os.execv(sys.argv[1], sys.argv[1:])",
)


class ProcessProvider(Provider):
    """An instance's tag is its record in the state directory. Both outlive the autoscaler."""

    poll_s = 0.25

    def __init__(self, site: ProviderContext, spec: ClusterSpec) -> None:
        super().__init__(site, spec)
        self._state_dir = site.state_dir
        self._records = site.state_dir.path / "instances"
        # Only a parent learns an exit status, and it must collect it.
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    async def instances(self) -> dict[str, Sighting]:
        ids = {record.stem for record in self._records.glob("*.json")}
        # Another autoscaler has ended these.
        for id in self._children.keys() - ids:
            if self._children[id].poll() is not None:
                del self._children[id]
        return {id: self._sighting(id) for id in ids}

    async def launch(self, launch: LaunchRequest) -> None:
        instance_id = launch.instance_id
        if self._record(instance_id).exists():
            return
        try:
            for folder in (self._records.name, _LOGS):
                self._state_dir.folder(folder)
            with self._log_file(instance_id).open("ab") as log:
                child = subprocess.Popen(
                    [*_AFTER_GO_AHEAD, *self._command(launch)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            self._start_once(instance_id, child)
        except OSError as error:
            raise ProviderError(f"cannot start a raylet: {error}") from None

    async def terminate(self, instance_id: str) -> None:
        for numbers in (STOP_AT_ONCE, [signal.SIGKILL]):
            if (pid := self._live_pid(instance_id)) is None:
                break
            with contextlib.suppress(ProcessLookupError):
                for number in numbers:
                    os.kill(pid, number)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(STOP_GRACE_S):
                    while self._live_pid(instance_id):
                        await asyncio.sleep(0.02)
        if pid := self._live_pid(instance_id):
            raise ProviderError(f"process {pid} does not end")
        if child := self._children.pop(instance_id, None):
            child.wait()
        try:
            self._record(instance_id).unlink(missing_ok=True)
        except OSError as error:
            raise ProviderError(f"cannot remove {error.filename}: {error.strerror}") from None
        self._prune_logs()

    def _start_once(self, instance_id: str, child: subprocess.Popen[bytes]) -> None:
        """No raylet runs without a record, and of two autoscalers only one can make that."""
        record = {"pid": child.pid, "started": start_time_s(child.pid)}
        draft = self._records / f"{instance_id}.{child.pid}.draft"
        try:
            draft.write_text(json.dumps(record))
            self._record(instance_id).hardlink_to(draft)
        except OSError as error:
            child.communicate()
            if not isinstance(error, FileExistsError):
                raise
        else:
            self._children[instance_id] = child
            if child.stdin:
                with child.stdin:
                    child.stdin.write(b"\n")
        finally:
            draft.unlink(missing_ok=True)

    def _command(self, launch: LaunchRequest) -> list[str]:
        # -P keeps the working folder off the path, where a user's file could shadow a module.
        raylet = [sys.executable, "-P", "-m", "roost_raylet", f"--host={self.site.host}"]
        return [*raylet, *launch.raylet_flags]

    def _sighting(self, instance_id: str) -> Sighting:
        if self._live_pid(instance_id):
            return Sighting(Presence.UP)
        child = self._children.get(instance_id)
        status = child.poll() if child else None
        cause = Cause(code=Cause.RAYLET_EXITED)
        if status is not None and status < 0:
            cause.signal = -status
        elif status is not None:
            cause.exit_code = status
        if status is None or status > 0:
            cause.text = last_words(tail_of(self._log_file(instance_id)))
        return Sighting(Presence.EXITED, known_cause=cause)

    def _live_pid(self, instance_id: str) -> int | None:
        """The start time shows whether the pid has gone to another process since."""
        try:
            record = json.loads(self._record(instance_id).read_bytes())
            pid, recorded_s = int(record["pid"]), record["started"]
            started_s = start_time_s(pid)
        except _BAD_RECORD:
            return None
        return pid if started_s is not None and started_s == recorded_s else None

    def _prune_logs(self) -> None:
        with contextlib.suppress(OSError):
            logs = (self._state_dir.path / _LOGS).glob("node-*.log")
            ended = [log for log in logs if not self._record(log.stem[len("node-") :]).exists()]
            for log in sorted(ended, key=lambda log: log.stat().st_mtime)[:-ENDED_LOGS_KEPT]:
                log.unlink()

    def _record(self, instance_id: str) -> Path:
        return self._records / f"{instance_id}.json"

    def _log_file(self, instance_id: str) -> Path:
        return self._state_dir.path / _LOGS / f"node-{instance_id}.log"
