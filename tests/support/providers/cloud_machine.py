"""Stands in for a machine of EC2 or Compute Engine: runs its scripts as processes on this one.

The scripts' PATH is one folder. It has a few harmless tools, a `poweroff` that only leaves a mark,
and a `curl` that can reach nothing but this machine's metadata service, on loopback.
"""

import contextlib
import email
import gzip
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil

from tests.support.waiting import wait_until

# Every process of a machine inherits it, whatever group it moves to.
_MARK = "TEST_MACHINE"
_TOOLS = """
    bash cat chmod cp cut env getconf grep gzip id mkdir mv rm sed sh tail tar tee timeout
""".split()  # noqa: SIM905
_SESSION = "a-session"
_GCE = "/computeMetadata/v1/instance/"


def scripts_of(user_data):
    """Return the scripts in `user_data`, in the order that cloud-init runs them."""
    if user_data.startswith(b"\x1f\x8b"):
        user_data = gzip.decompress(user_data)
    if user_data.startswith(b"#!"):
        return [user_data]
    parts = (part for part in email.message_from_bytes(user_data).walk() if not part.is_multipart())
    named = {
        part.get_filename(f"part-{number:03}"): part.get_payload(decode=True)
        for number, part in enumerate(parts, 1)
    }
    return [named[name] for name in sorted(named) if named[name].startswith(b"#!")]


class Machine:
    """One machine, which starts to run its user data or startup script at once.

    `python` is the shell command that stands in for its python3, and `tools` has more such by
    name. `gce_metadata` is what Compute Engine's metadata service has, by path, and gains the guest
    attributes that are written.
    """

    def __init__(
        self, folder, user_data, python=f'exec {sys.executable} "$@"', gce_metadata=(), tools=()
    ):
        self.folder, self.spot_notice = folder, False
        self.gce_metadata = dict(gce_metadata)
        # The path and credentials of each DELETE that was meant for Compute Engine's API.
        self.deletions = []
        self._metadata = HTTPServer(("127.0.0.1", 0), self._metadata_handler())
        threading.Thread(target=self._metadata.serve_forever, args=[0.02], daemon=True).start()
        self._install(python, dict(tools))
        files = []
        for number, script in enumerate(scripts_of(user_data)):
            files.append(folder / f"script-{number}")
            files[-1].write_bytes(script)
        service = f"127.0.0.1:{self._metadata.server_port}"
        self._env = {"PATH": folder / "bin", "HOME": folder, "TMPDIR": folder, _MARK: folder}
        self._env["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = f"http://{service}"
        self._env["GCE_METADATA_HOST"] = service
        self.process = self.spawn('for script; do bash "$script"; done', *files)

    def spawn(self, script, *arguments):
        """Start a script as the machine's root would, with its output on the console."""
        with (self.folder / "console").open("ab") as console:
            return subprocess.Popen(
                [self.folder / "bin/bash", "-c", script, "-", *arguments],
                env=self._env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )

    @property
    def console(self):
        return (self.folder / "console").read_text(errors="replace")

    @property
    def powered_off(self):
        return (self.folder / "off").exists()

    def pull_the_plug(self):
        """Kill every process of the machine, and stop its metadata service."""
        wait_until(lambda: not self._kill_its_processes())
        self.process.wait()
        self._metadata.shutdown()
        self._metadata.server_close()

    def _kill_its_processes(self):
        found = self.process.poll() is None
        self.process.kill()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == str(self.folder):
                    process.kill()
                    found = True
        return found

    def _install(self, python, more_tools):
        tools = self.folder / "bin"
        tools.mkdir(parents=True)
        for name in _TOOLS:
            (tools / name).symlink_to(shutil.which(name))
        only_here = f"--connect-to ::127.0.0.1:{self._metadata.server_port}"
        for path, text in {
            tools / "poweroff": f": >{shlex.quote(str(self.folder / 'off'))}",
            tools / "runuser": 'echo "$2" >"$HOME/user"; shift 3; exec "$@"',
            tools / "loginctl": 'echo "$@" >"$HOME/logind"',
            tools / "chown": ":",
            tools / "useradd": 'echo "$@" >"$HOME/useradd"',
            tools / "usermod": 'echo "$@" >>"$HOME/usermod"',
            tools / "sleep": f"exec {shutil.which('sleep')} 0.2",
            tools / "curl": f'exec {shutil.which("curl") or "curl-is-missing"} {only_here} "$@"',
            tools / "python3": python,
            **{tools / name: text for name, text in more_tools.items()},
        }.items():
            path.write_text(f"#!/bin/sh\n{text}\n")
            path.chmod(0o755)
        # As on Ubuntu, the rest of ~/.bashrc is for interactive shells alone.
        (self.folder / ".bash_profile").write_text(". ~/.bashrc\n")
        (self.folder / ".bashrc").write_text('[[ $- == *i* ]] || return\nPATH="$HOME/bin:$PATH"\n')

    def _metadata_handler(machine):
        class Handler(BaseHTTPRequestHandler):
            def do_PUT(self):
                if key := self._gce_key():
                    size = int(self.headers["Content-Length"])
                    machine.gce_metadata[key] = self.rfile.read(size).decode()
                    return self._reply(True, "")
                asked = self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
                return self._reply(self.path == "/latest/api/token" and asked, _SESSION)

            def do_GET(self):
                if key := self._gce_key():
                    values = machine.gce_metadata | {"preempted": str(machine.spot_notice).upper()}
                    return self._reply(key in values, values.get(key, ""))
                allowed = self.headers["X-aws-ec2-metadata-token"] == _SESSION
                known = self.path == "/latest/meta-data/spot/instance-action"
                return self._reply(
                    allowed and known and machine.spot_notice, '{"action": "terminate"}'
                )

            def do_DELETE(self):
                machine.deletions.append((self.path, self.headers["Authorization"]))
                self._reply(True, "{}")

            def _gce_key(self):
                is_gce = self.headers["Metadata-Flavor"] == "Google" and self.path.startswith(_GCE)
                return is_gce and self.path.removeprefix(_GCE)

            def _reply(self, found, text):
                self.send_response(200 if found else 404)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_):
                pass

        return Handler


class Boot:
    """The machines of one test. `on_power_off` gets the id of one that turned itself off."""

    def __init__(self, on_power_off):
        self._on_power_off, self.machines, self.tools = on_power_off, {}, {}
        # Short, for the path of a raylet's unix socket.
        self._folder = Path(tempfile.mkdtemp(prefix="vm-"))
        self._watchers = []

    def start(self, id, user_data, **options):
        folder = self._folder / str(len(self.machines))
        self.machines[id] = Machine(folder, user_data, tools=self.tools, **options)
        self._watchers.append(threading.Thread(target=self._watch, args=[id]))
        self._watchers[-1].start()

    def pull_the_plug(self, id):
        if machine := self.machines.get(id):
            machine.pull_the_plug()

    def close(self):
        for id, machine in list(self.machines.items()):
            self.pull_the_plug(id)
            # pytest shows this only when the test has failed.
            print(f"--- console of {id}\n{machine.console[-2000:]}")
        for watcher in self._watchers:
            watcher.join()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _watch(self, id):
        machine = self.machines[id]
        machine.process.wait()
        if machine.powered_off:
            machine.pull_the_plug()
            self._on_power_off(id, machine)
