"""Runs real `roost` commands and clusters for a test, apart from the user's and other tests'."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from roost.core.model.providers import PROCESS_PROVIDER
from roost.local_cluster import process_records, services
from roost.state_dir.first_spec import first_spec
from roost.state_dir.folder import StateDir
from roost.system.errors import ClusterError
from tests.support.waiting import wait_until

ROOST = (sys.executable, "-m", "roost_cli")
# An environment variable that marks a sandbox's processes. Every descendant inherits it, whatever
# state directory or session it moves to.
_MARK = "TEST_SANDBOX"
_DISPLAY_SETTINGS = ("FORCE_COLOR", "TTY_COMPATIBLE", "GITHUB_ACTIONS", "COLUMNS")


class Sandbox:
    """A private state directory, temporary folder and environment, and the processes run there."""

    def __init__(self):
        # Not under pytest's tmp_path, which is too long for the path of a unix socket.
        self.folder = Path(tempfile.mkdtemp(prefix="rt-"))
        self.state_dir = self.folder / "home"
        self.temporary = self.folder / "tmp"
        self.temporary.mkdir()
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("ROOST_") and name not in _DISPLAY_SETTINGS
        }
        self.env |= {"ROOST_HOME": str(self.state_dir), "TMPDIR": str(self.temporary)}
        self.env[_MARK] = self.folder.name
        self._spawned = []

    def write(self, name, content):
        """Write text, or a dict as JSON, and return the path."""
        path = self.folder / name
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def run(self, *command, env=None, timeout=90, **options):
        """Run a command to its end. `env` is added to the sandbox's environment."""
        options = {"cwd": self.folder, "text": True, "capture_output": True} | options
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        environment = self.env | (env or {})
        return subprocess.run(list(map(str, command)), env=environment, timeout=timeout, **options)

    def spawn(self, *command, env=None, **options):
        """Start a command in a session of its own, with pipes for its output."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.folder, "text": True, "start_new_session": True} | pipes | options
        process = subprocess.Popen(list(map(str, command)), env=self.env | (env or {}), **options)
        self._spawned.append(process)
        return process

    def roost(self, *arguments, **options):
        return self.run(*ROOST, *arguments, **options)

    def spawn_roost(self, *arguments, **options):
        return self.spawn(*ROOST, *arguments, **options)

    def json(self, command, *arguments, **options):
        """Run a `roost` command that must succeed, with --json, and return its parsed output."""
        done = self.roost(command, "--json", *arguments, **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def status(self):
        return self.json("status")

    def owns(self, process):
        """True if a process was started from this sandbox, directly or not."""
        return process.environ().get(_MARK) == self.folder.name

    def processes(self):
        """Return every live process that was started from this sandbox, directly or not."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if self.owns(process):
                    found.append(process)
        return found

    def close(self):
        """Stop the cluster, and fail if that leaves any process."""
        try:
            for process in self._spawned:
                # On SIGTERM a raylet would wait for its work.
                is_raylet = any(word.endswith("raylet") for word in process.args)
                process.send_signal(signal.SIGINT if is_raylet else signal.SIGTERM)
            self._shut_down()
            if self.processes():
                self.roost("down")
            with contextlib.suppress(AssertionError):
                wait_until(lambda: not self.processes(), timeout_s=15)
        finally:
            left = []
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    left.append(" ".join(process.cmdline()))
                    process.kill()
            for process in self._spawned:
                with process:
                    process.kill()
            shutil.rmtree(self.folder, ignore_errors=True)
        assert not left, f"left running: {left}"

    def _shut_down(self):
        """Stop the supervisor, as `roost down` does first, if the nodes are local processes.

        That ends the whole cluster. The rest of `roost down` would cost each test two more
        interpreters, only to delete files that go with the sandbox's folder anyway.
        """
        state_dir = StateDir(self.state_dir)
        # A test may have spoilt the state directory.
        with contextlib.suppress(ClusterError):
            if first_spec(state_dir).provider == PROCESS_PROVIDER:
                process_records.stop(
                    process_records.running(state_dir, services.SUPERVISOR), grace_s=30
                )


class Cluster(Sandbox):
    """A sandbox whose state directory holds a cluster from `roost up`."""

    def up(self, file, *options, env=None):
        self.env |= env or {}
        self.file = self.write("cluster.yaml", file)
        # A test that wants a dashboard passes --dashboard, and the later option wins.
        self.started = self.json("up", self.file, "--no-dashboard", *options)
        self.address = self.started["address"]
        self.token = (self.state_dir / "token").read_text()

    def logs(self):
        """Return the end of each service's log, for a failure's report."""
        files = sorted((self.state_dir / "logs").glob("*"))
        return "\n".join(
            f"--- {file.name}\n{file.read_text(errors='replace')[-2000:]}"
            for file in files
            if file.is_file()
        )


def end_all(cluster, number):
    """Send this signal to every process of the cluster until none is left, as a reboot does."""

    def signal_those_left():
        for process in (left := cluster.processes()):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        return not left

    wait_until(signal_those_left)
