"""The process provider, which runs each node as a raylet process on this machine.

It keeps a record of each instance under `instances/` in the state directory, and the raylet's
output under `logs/`. A raylet offers the resources that its node type declares.
"""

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
from roost.system.failure_summary import read_log_tail, summarize_failure
from roost.system.processes import start_time_s
from roost_autoscaler.providers.interface import (
    LaunchRequest,
    Provider,
    ProviderContext,
    ProviderError,
)

# Both are sent, as SIGTERM alone would start a drain, and a raylet that is still starting may
# ignore SIGINT.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
STOP_GRACE_S = 3.0
ENDED_LOGS_KEPT = 100
_LOGS = "logs"
# These errors mean that a record is missing or corrupt. Other OSErrors are left out, so that a
# moment without file descriptors does not read as the end of every instance.
_BAD_RECORD_ERRORS = (
    *(FileNotFoundError, IsADirectoryError, PermissionError),
    *(ValueError, KeyError, TypeError),
)
# A wrapper that runs the command after it once it reads a byte from stdin. If the autoscaler dies
# first, the pipe closes and the wrapper exits.
_EXEC_WHEN_SIGNALLED = (
    *(sys.executable, "-I", "-S", "-c"),
    "import os, sys; os.read(0, 1) and os.execv(sys.argv[1], sys.argv[1:])",
)


class ProcessProvider(Provider):
    """Runs instances as local processes. An instance's record file serves as its tag.

    Both the process and its record outlive the autoscaler.
    """

    poll_s = 0.25

    def __init__(self, context: ProviderContext, spec: ClusterSpec) -> None:
        super().__init__(context, spec)
        self._state_dir = context.state_dir
        self._records_dir = context.state_dir.path / "instances"
        # The raylets that this autoscaler started. Only their parent can collect an exit status.
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    async def instances(self) -> dict[str, Sighting]:
        ids = {record.stem for record in self._records_dir.glob("*.json")}
        # A child with no record was terminated by another autoscaler, and has only to be reaped.
        for id in self._children.keys() - ids:
            if self._children[id].poll() is not None:
                del self._children[id]
        return {id: self._sighting(id) for id in ids}

    async def launch(self, launch: LaunchRequest) -> None:
        """Start a raylet as a local process and record it, unless the instance has a record."""
        instance_id = launch.instance_id
        if self._record_file(instance_id).exists():
            return
        try:
            for folder in (self._records_dir.name, _LOGS):
                self._state_dir.folder(folder)
            with self._log_file(instance_id).open("ab") as log:
                child = subprocess.Popen(
                    [*_EXEC_WHEN_SIGNALLED, *self._command(launch)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            self._record_and_start(instance_id, child)
        except OSError as error:
            raise ProviderError(f"cannot start a raylet: {error}") from None

    async def terminate(self, instance_id: str) -> None:
        """Ask the raylet to stop, kill it if it outlasts its grace, and remove its record."""
        for signals in (STOP_SIGNALS, [signal.SIGKILL]):
            if (pid := self._live_pid(instance_id)) is None:
                break
            with contextlib.suppress(ProcessLookupError):
                for number in signals:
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
            self._record_file(instance_id).unlink(missing_ok=True)
        except OSError as error:
            raise ProviderError(f"cannot remove {error.filename}: {error.strerror}") from None
        self._prune_logs()

    def _record_and_start(self, instance_id: str, child: subprocess.Popen[bytes]) -> None:
        """Create the instance's record, and only then let the waiting child become a raylet.

        No raylet thus runs without a record. If two autoscalers launch the same instance, only one
        can create the hard link, and the other's child exits.
        """
        record = {"pid": child.pid, "started": start_time_s(child.pid)}
        draft = self._records_dir / f"{instance_id}.{child.pid}.draft"
        try:
            draft.write_text(json.dumps(record))
            self._record_file(instance_id).hardlink_to(draft)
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
        raylet = [sys.executable, "-P", "-m", "roost_raylet", f"--host={self.context.host}"]
        return [*raylet, *launch.raylet_flags]

    def _sighting(self, instance_id: str) -> Sighting:
        """Return whether the instance's raylet runs, and otherwise how it exited."""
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
            cause.text = summarize_failure(read_log_tail(self._log_file(instance_id)))
        return Sighting(Presence.EXITED, known_cause=cause)

    def _live_pid(self, instance_id: str) -> int | None:
        """Return the pid of an instance's raylet if it still runs.

        The recorded start time shows whether the pid has since been given to another process.
        """
        try:
            record = json.loads(self._record_file(instance_id).read_bytes())
            pid, recorded_s = int(record["pid"]), record["started"]
            started_s = start_time_s(pid)
        except _BAD_RECORD_ERRORS:
            return None
        return pid if started_s is not None and started_s == recorded_s else None

    def _prune_logs(self) -> None:
        """Delete the logs of ended instances, except for the newest `ENDED_LOGS_KEPT`."""
        with contextlib.suppress(OSError):
            logs = (self._state_dir.path / _LOGS).glob("node-*.log")
            ended = [
                log for log in logs if not self._record_file(log.stem[len("node-") :]).exists()
            ]
            for log in sorted(ended, key=lambda log: log.stat().st_mtime)[:-ENDED_LOGS_KEPT]:
                log.unlink()

    def _record_file(self, instance_id: str) -> Path:
        return self._records_dir / f"{instance_id}.json"

    def _log_file(self, instance_id: str) -> Path:
        return self._state_dir.path / _LOGS / f"node-{instance_id}.log"
