"""One container of the test kubelet: a local process, its probes and its status."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

import psutil

from tests.infra.kubernetes.inputs import expand

_ENTER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("enter.py")))
# An environment variable that every descendant inherits, so that all can end with the container.
_MARK = "TEST_CONTAINER"
_RESTART_DELAY_S = 1.0
_IDLE = ["sleep", "infinity"]


def timestamp():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def can_enter(folder):
    """True if this machine lets a process have namespaces of its own."""
    plan = {"root": str(folder), "mounts": {}, "user": 0, "read_only": True, "folder": "/"}
    plan["hostname"] = "pod"
    return subprocess.run([*_ENTER, json.dumps(plan), "true"], capture_output=True).returncode == 0


class Container:
    """One container, which the kubelet starts, observes and restarts."""

    def __init__(self, spec, folder, ip):
        self.spec, self.log, self._ip = spec, folder / f"{spec['name']}.log", ip
        self.state = {"waiting": {"reason": "ContainerCreating"}}
        self.ready = False
        self._last_state, self._starts, self._not_before = {}, 0, 0.0
        self._process, self._mark = None, uuid.uuid4().hex
        self._probes = {}

    @property
    def running(self):
        return "running" in self.state

    @property
    def exit_code(self):
        return self.state.get("terminated", {}).get("exitCode")

    @property
    def due(self):
        return "waiting" in self.state and time.monotonic() >= self._not_before

    @property
    def status(self):
        return {
            "name": self.spec["name"],
            "image": self.spec["image"],
            "imageID": "",
            "state": self.state,
            "lastState": self._last_state,
            "ready": self.ready,
            "started": self.running and "startupProbe" not in self._probes,
            "restartCount": max(self._starts - 1, 0),
        }

    def wait(self, reason, message):
        self.state = {"waiting": {"reason": reason, "message": message}}
        self._not_before = time.monotonic() + _RESTART_DELAY_S

    def start(self, plan, image_variables, variables):
        self._plan, self._env = plan, image_variables | variables | {_MARK: self._mark}
        words = [*self.spec.get("command", ()), *self.spec.get("args", ())]
        with self.log.open("ab") as log:
            command = [expand(word, variables) for word in words] or _IDLE
            self._process = self.spawn(command, stdout=log, stderr=log)
        self.state, self._starts = {"running": {"startedAt": timestamp()}}, self._starts + 1
        kinds = ("startupProbe", "readinessProbe", "livenessProbe")
        self._probes = {kind: _Probe(self, self.spec[kind]) for kind in kinds if kind in self.spec}

    def spawn(self, command, **options):
        return subprocess.Popen(
            [*_ENTER, json.dumps(self._plan), *map(str, command)],
            env=self._env,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **options,
        )

    def accepts(self, port):
        with contextlib.suppress(OSError), socket.create_connection((self._ip, self.port(port)), 1):
            return True
        return False

    def port(self, name_or_number):
        ports = {each.get("name"): each["containerPort"] for each in self.spec.get("ports", ())}
        return ports.get(name_or_number, name_or_number)

    def signal(self, number):
        if self.running:
            self._process.send_signal(number)

    def observe(self):
        if not self.running:
            return
        if self._process.poll() is not None:
            self.end()
        elif startup := self._probes.get("startupProbe"):
            if startup.poll():
                del self._probes["startupProbe"]
            elif startup.failed:
                self.end()
        else:
            readiness, liveness = map(self._probes.get, ("readinessProbe", "livenessProbe"))
            self.ready = not readiness or readiness.poll()
            if liveness and not liveness.poll() and liveness.failed:
                self.end()

    def end(self):
        if not self.running:
            return
        self._process.kill()
        code = self._process.wait()
        for probe in self._probes.values():
            probe.cancel()
        while self._kill_the_rest():
            time.sleep(0.01)
        ended = {"exitCode": 128 - code if code < 0 else code, "finishedAt": timestamp()}
        ended |= {"reason": "Error" if code else "Completed", **self.state["running"]}
        if code and self.spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            ended["message"] = self.log.read_text(errors="replace")[-2048:]
        self.state, self.ready = {"terminated": ended}, False

    def restart(self):
        self._last_state = self.state
        self.wait("CrashLoopBackOff", f"back-off restarting failed container={self.spec['name']}")

    def _kill_the_rest(self):
        found = False
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark:
                    process.kill()
                    found = True
        return found


class _Probe:
    """One probe of a container.

    Commands and TCP ports are really tried, and any other kind passes.
    """

    def __init__(self, container, spec):
        self._container, self._spec = container, spec
        self._process, self._passing, self._failures = None, False, 0
        self._next = time.monotonic() + spec.get("initialDelaySeconds", 0)

    @property
    def failed(self):
        return self._failures >= self._spec["failureThreshold"]

    def poll(self):
        now = time.monotonic()
        if self._process:
            if self._process.poll() is not None or now > self._deadline:
                self._record(self.cancel() == 0)
        elif now >= self._next:
            self._next = now + self._spec["periodSeconds"]
            self._deadline = now + self._spec["timeoutSeconds"]
            if command := self._spec.get("exec", {}).get("command"):
                quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                self._process = self._container.spawn(command, **quiet)
            else:
                tcp = self._spec.get("tcpSocket")
                self._record(not tcp or self._container.accepts(tcp["port"]))
        return self._passing

    def cancel(self):
        if (process := self._process) is None:
            return None
        self._process = None
        process.kill()
        return process.wait()

    def _record(self, passed):
        self._failures = 0 if passed else self._failures + 1
        self._passing = passed or (self._passing and not self.failed)
