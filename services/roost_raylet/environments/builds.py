"""The process that builds one part of a runtime environment, and its log."""

import asyncio
import os
import re
from collections import deque
from collections.abc import Callable, Mapping

from roost import protocol as p
from roost.core.explain.cause_words import cause_words
from roost.core.model.causes import exit_cause
from roost_raylet.clients.client import Client, HomeParts
from roost_raylet.processes.forks import Forks
from roost_raylet.processes.output import Lines

_MAX_LINES = 200
_MAX_LINE_CHARACTERS = 500
# An actor's failure goes into the cluster's log, as the cause of its death.
_MAX_LOG_CHARACTERS = 6000
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"(://[^\s?]+\?)[^\s`'\")]+")
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|KEY", re.IGNORECASE)
_SHORTEST_SECRET = 6
_HIDDEN = "****"


class Build:
    """It comes from the fork server, so it and all that it starts end with the raylet."""

    def __init__(
        self,
        home: HomeParts,
        forks: Forks,
        job: p.JobInfo,
        order: p.Unpack | p.Install,
        variables: dict[str, str],
        on_line: Callable[[], None],
    ) -> None:
        """Raises OSError if there can be no more processes."""
        # Once the process is gone: None if it succeeded, and otherwise its log.
        self.failure: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._lines: deque[str] = deque(maxlen=_MAX_LINES)
        self._variables = {**os.environ, **variables}
        self._on_line = on_line
        self._forks = forks
        self._child = child = forks.fork()
        os.close(child.tickets_in)
        os.close(child.tickets_out)
        self._client = Client(home, child.link, job)
        # The lease that started this build may leave it to another job's.
        archive = order.archive if isinstance(order, p.Unpack) else None
        self._held = [archive.object_id] if archive and not archive.url else []
        self._objects = home.objects
        self._objects.add_refs(self._held)
        self._output = [Lines(pipe, self._add) for pipe in (child.stdout, child.stderr)]
        for lines in self._output:
            lines.follow()
        child.on_exit = self._on_exit
        child.link.send(order)
        self._client.welcome(variables)

    @property
    def last_line(self) -> str:
        return self._lines[-1].strip() if self._lines else ""

    @property
    def log(self) -> str:
        return "\n".join(self._lines)[-_MAX_LOG_CHARACTERS:]

    def kill(self) -> None:
        self._forks.signal(self._child)

    def _add(self, text: str) -> None:
        for line in text.splitlines()[-_MAX_LINES:]:
            if line.strip():
                shown = without_secrets(line[: 8 * _MAX_LINE_CHARACTERS], self._variables)
                self._lines.append(shown[:_MAX_LINE_CHARACTERS])
        self._on_line()

    def _on_exit(self, exit_code: int) -> None:
        for lines in self._output:
            lines.close()
        self._client.leave()
        self._objects.remove_refs(self._held)
        if exit_code < 0 or not self._lines:
            self._lines.append(f"the installer {cause_words(exit_cause(exit_code))}")
        self.failure.set_result(self.log if exit_code else None)


def without_secrets(text: str, variables: Mapping[str, str]) -> str:
    for name, value in variables.items():
        if len(value) >= _SHORTEST_SECRET and value in text and _SECRET_NAME.search(name):
            text = text.replace(value, _HIDDEN)
    return _QUERY.sub(rf"\1{_HIDDEN}", _CREDENTIALS.sub(_HIDDEN, text))
