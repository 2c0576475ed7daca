"""Stands in for an EC2 instance and its cloud-init: runs user data as a process on this machine.

The scripts' PATH is one folder. It has a few harmless tools, a `poweroff` that only leaves a mark,
and a `curl` that can reach nothing but this instance's metadata service, on loopback.
"""

import contextlib
import email
import gzip
import shlex
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil

from tests.support.waiting import wait_until

# Every process of a machine inherits it, whatever group it moves to.
_MARK = "TEST_MACHINE"
_TOOLS = ("base64", "bash", "id", "mktemp", "timeout")
_SESSION = "a-session"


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
    """One instance, which starts to run its user data at once.

    `python` is the shell command that stands in for its python3.
    """

    def __init__(self, folder, user_data, python=f'exec {sys.executable} "$@"'):
        self.folder, self.spot_notice = folder, False
        self._metadata = HTTPServer(("127.0.0.1", 0), self._metadata_handler())
        threading.Thread(target=self._metadata.serve_forever, args=[0.02], daemon=True).start()
        self._install(python)
        files = []
        for number, script in enumerate(scripts_of(user_data)):
            files.append(folder / f"script-{number}")
            files[-1].write_bytes(script)
        service = f"http://127.0.0.1:{self._metadata.server_port}"
        own = {"PATH": folder / "bin", "HOME": folder, "TMPDIR": folder, _MARK: folder}
        with (folder / "console").open("wb") as console:
            self.process = subprocess.Popen(
                [folder / "bin/bash", "-c", 'for script; do bash "$script"; done', "-", *files],
                env=own | {"AWS_EC2_METADATA_SERVICE_ENDPOINT": service},
                cwd=folder,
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

    def _install(self, python):
        tools, users_tools = self.folder / "bin", self.folder / "users-bin"
        tools.mkdir(parents=True)
        users_tools.mkdir()
        for name in _TOOLS:
            (tools / name).symlink_to(shutil.which(name))
        only_here = f"--connect-to ::127.0.0.1:{self._metadata.server_port}"
        for path, text in {
            tools / "poweroff": f": >{shlex.quote(str(self.folder / 'off'))}",
            tools / "runuser": 'echo "$2" >"$HOME/user"; shift 3; exec "$@"',
            tools / "loginctl": 'echo "$@" >"$HOME/logind"',
            tools / "chown": ":",
            tools / "sleep": f"exec {shutil.which('sleep')} 0.2",
            tools / "curl": f'exec {shutil.which("curl") or "curl-is-missing"} {only_here} "$@"',
            users_tools / "python3": python,
        }.items():
            path.write_text(f"#!/bin/sh\n{text}\n")
            path.chmod(0o755)
        # As on Ubuntu, the rest of ~/.bashrc is for interactive shells alone.
        (self.folder / ".bash_profile").write_text(". ~/.bashrc\n")
        (self.folder / ".bashrc").write_text(
            '[[ $- == *i* ]] || return\nPATH="$HOME/users-bin:$HOME/bin:$PATH"\n'
        )

    def _metadata_handler(machine):
        class Handler(BaseHTTPRequestHandler):
            def do_PUT(self):
                asked = self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
                self._reply(self.path == "/latest/api/token" and asked, _SESSION)

            def do_GET(self):
                allowed = self.headers["X-aws-ec2-metadata-token"] == _SESSION
                known = self.path == "/latest/meta-data/spot/instance-action"
                self._reply(allowed and known and machine.spot_notice, '{"action": "terminate"}')

            def _reply(self, found, text):
                self.send_response(200 if found else 404)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_):
                pass

        return Handler
