"""Follows a page as its reader would: one shell, in a copy of the checkout's examples."""

import json
import os
import re
import shutil
import sys
import time
from pathlib import Path

from tests.docs.matching import matches
from tests.docs.pages import ROOT
from tests.docs.rules import mistakes
from tests.scenarios import test_transcripts
from tests.serve.web import free_port

# These commands change nothing and may lag behind an earlier one, so they are retried.
_READ_ONLY = re.compile(r"roost (why|status|history|serve status)\b|curl ")
_RETRY_TIMEOUT_S = 60
_SERVE_PORT = re.compile(r"\b8000\b")
# Each command gets a new shell, which takes over the last one's folder and variables.
_RESUME = """
set -eo pipefail
[ ! -f "$SHELL_STATE" ] || . "$SHELL_STATE"
trap '{ export -p; printf "cd %q\\n" "$PWD"; } > "$SHELL_STATE"' EXIT
"""


class Reader:
    """Runs a page's blocks in order in a sandbox, and fails at the first that is wrong."""

    def __init__(self, sandbox):
        self._sandbox = sandbox
        self._port = str(free_port())
        self._last = None
        shutil.copytree(ROOT / "deploy", sandbox.folder / "deploy")
        for file in (sandbox.folder / "deploy/examples").glob("*.yaml"):
            file.write_text(self._with_own_port(file.read_text()))
        # The tests' own environment stands in for the one that `make` sets up.
        (sandbox.folder / ".venv/bin").mkdir(parents=True)
        sandbox.write(".venv/bin/activate", "")
        sandbox.env |= {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{sandbox.env['PATH']}",
            "SHELL_STATE": str(sandbox.folder / "shell-state"),
            "no_proxy": "*",
        }

    def follow(self, page, needs=""):
        """Run those of the page's blocks that need this, which by default is nothing."""
        # Before anything runs, as an unmarked block could reach an engine or a cloud.
        found = "\n".join(mistakes(page))
        assert not found, found
        for block in page.blocks:
            if block.not_run or block.needs != needs:
                continue
            if block.setup:
                self._type(block, block.setup)
            if block.file:
                self._type(block, f"cat > {block.file}", stdin=block.text)
            elif take := getattr(self, f"_take_{block.kind}", None):
                take(block)

    def _take_sh(self, block):
        for command in block.lines():
            self._type(block, command)

    def _take_console(self, block):
        for command, shown in block.transcript():
            self._type(block, command, shown)

    def _take_python(self, block):
        self._type(block, "cat > example.py && python example.py", stdin=block.text)

    def _take_output(self, block):
        assert matches(block.text, self._last.stdout, self._last.stderr), _report(block, self._last)

    def _take_yaml(self, block):
        self._type(block, "roost check --json -", stdin=block.text)
        assert json.loads(self._last.stdout)["findings"] == [], _report(block, self._last)

    def _take_scenario(self, block):
        test_transcripts.test_transcript(self._sandbox.write("scenario.txt", block.text))

    def _type(self, block, command, shown="", stdin=""):
        script, stdin = _RESUME + self._with_own_port(command), self._with_own_port(stdin)
        deadline = time.monotonic() + (_RETRY_TIMEOUT_S if _READ_ONLY.match(command) else 0)
        while True:
            done = self._last = self._sandbox.run("bash", "-c", script, input=stdin)
            if _is_as_shown(command, shown, done):
                return
            assert time.monotonic() < deadline, f"$ {command}\n{_report(block, done)}"
            time.sleep(0.2)

    def _with_own_port(self, text):
        return _SERVE_PORT.sub(self._port, text)


def _is_as_shown(command, shown, done):
    if re.search(r"^error: ", shown, re.MULTILINE):
        statuses = (1, 2)
    else:
        # For `plan`, 1 is an answer: some work would wait.
        statuses = (0, 1) if command.startswith("roost plan") else (0,)
    shows_output = bool(shown.strip())
    return done.returncode in statuses and (
        not shows_output or matches(shown, done.stdout, done.stderr)
    )


def _report(block, done):
    return (
        f"{block.place} is not what happens. The status was {done.returncode}.\n"
        f"--- stdout\n{done.stdout}--- stderr\n{done.stderr}"
    )
