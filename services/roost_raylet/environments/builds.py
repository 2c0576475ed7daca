"""Starts the process that builds one artifact of a runtime environment, and keeps its log.

This is the raylet's side, and `processes.installer` is what runs in that process. Users see the
log, so secrets are masked in it.
"""

import asyncio
import os
import re
from collections import deque
from collections.abc import Callable, Mapping

from roost import protocol as p
from roost.core.explain.cause_words import cause_words
from roost.core.model.causes import exit_cause
from roost_raylet.clients.client import Client, HomeParts
from roost_raylet.processes.forks import ForkClient
from roost_raylet.processes.output import LineReader

_MAX_LINES = 200
_MAX_LINE_CHARACTERS = 500
# An actor's failure goes into the cluster's log, as the cause of its death.
MAX_LOG_CHARACTERS = 6000
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"(://[^\s?]+\?)[^\s`'\")]+")
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|KEY", re.IGNORECASE)
_MIN_SECRET_CHARACTERS = 6
_MASK = "****"


class Build:
    """One installer process. The fork server ends it, and all that it starts, with the raylet."""

    def __init__(
        self,
        home: HomeParts,
        forks: ForkClient,
        job: p.JobInfo,
        request: p.Unpack | p.Install,
        variables: dict[str, str],
        on_line: Callable[[], None],
    ) -> None:
        """Start the process. Raises OSError if there can be no more."""
        # Resolves once the process is gone: to None if it succeeded, and otherwise to its log.
        self.failure: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._lines: deque[str] = deque(maxlen=_MAX_LINES)
        self._variables = {**os.environ, **variables}
        self._on_line = on_line
        self._forks = forks
        self._child = child = forks.fork()
        os.close(child.tickets_write)
        os.close(child.tickets_read)
        self._client = Client(home, child.link, job)
        # The build keeps its own reference to the archive, as the lease that started it may end
        # while another job's lease still waits for it.
        archive = request.archive if isinstance(request, p.Unpack) else None
        self._refs = [archive.object_id] if archive and archive.object_id else []
        self._objects = home.objects
        self._objects.add_refs(self._refs)
        self._output = [LineReader(pipe, self._add_output) for pipe in (child.stdout, child.stderr)]
        for reader in self._output:
            reader.follow()
        child.on_exit = self._on_exit
        child.link.send(request)
        self._client.welcome(variables)

    @property
    def last_line(self) -> str:
        return self._lines[-1].strip() if self._lines else ""

    @property
    def log(self) -> str:
        return "\n".join(self._lines)[-MAX_LOG_CHARACTERS:]

    def kill(self) -> None:
        self._forks.signal(self._child)

    def _add_output(self, text: str) -> None:
        for line in text.splitlines()[-_MAX_LINES:]:
            if line.strip():
                shown = without_secrets(line[: 8 * _MAX_LINE_CHARACTERS], self._variables)
                self._lines.append(shown[:_MAX_LINE_CHARACTERS])
        self._on_line()

    def _on_exit(self, exit_code: int) -> None:
        """Clean up after the process, and resolve `failure`."""
        for reader in self._output:
            reader.close()
        self._client.leave()
        self._objects.remove_refs(self._refs)
        if exit_code < 0 or not self._lines:
            self._lines.append(f"the installer {cause_words(exit_cause(exit_code))}")
        self.failure.set_result(self.log if exit_code else None)


def without_secrets(text: str, variables: Mapping[str, str]) -> str:
    """Mask the credentials and queries of URLs, and the values of variables with secret names."""
    for name, value in variables.items():
        if len(value) >= _MIN_SECRET_CHARACTERS and value in text and _SECRET_NAME.search(name):
            text = text.replace(value, _MASK)
    return _QUERY.sub(rf"\1{_MASK}", _CREDENTIALS.sub(_MASK, text))
