"""Watches the start of a worker that has a `py_executable` or a set-up hook.

Both are a user's code, and may fail or hang before the worker takes its first lease. That is a
failure of the runtime environment: it is not retried, and its error quotes the worker's stderr.
"""

import asyncio
import os
import signal
from collections.abc import Callable, Mapping

from roost.core.explain.cause_words import cause_words
from roost.core.model.causes import exit_cause
from roost.internal.causes_pb2 import Cause
from roost_raylet.environments.builds import MAX_LOG_CHARACTERS, without_secrets
from roost_raylet.environments.preparation import PreparedEnvironment


class CustomStart:
    """One such start, until the worker answers its first lease or exits."""

    def __init__(
        self, prepared: PreparedEnvironment, variables: Mapping[str, str], kill: Callable[[], None]
    ) -> None:
        self._launch, self._timeout_s = prepared.launch, prepared.timeout_s
        self._variables = variables
        self._stderr = ""
        self._timed_out = False
        self._kill = kill
        self._timer = None
        if self._timeout_s >= 0:
            self._timer = asyncio.get_running_loop().call_later(self._timeout_s, self._on_timeout)

    def add_stderr(self, lines: str) -> None:
        masked = without_secrets(lines, {**os.environ, **self._variables})
        self._stderr = f"{self._stderr}{masked}\n"[-MAX_LOG_CHARACTERS:]

    def stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def failure(self, exit_code: int, node_id: str) -> Cause | None:
        """Return why the start failed, or None for a SIGKILL, which is no fault of the user's."""
        if self._timed_out:
            how = f"took over {self._timeout_s} s (setup_timeout_seconds)"
        elif exit_code == -signal.SIGKILL:
            return None
        else:
            how = f"failed, and the worker {cause_words(exit_cause(exit_code))}"
        # The command is not quoted, as it may hold a secret.
        steps = ["py_executable"] if self._launch.py_executable else []
        if hook := self._launch.setup_hook:
            steps.append(f"worker_process_setup_hook {hook.name}")
        text = f"{' or '.join(steps)} {how}\n{self._stderr}".rstrip()
        return Cause(code=Cause.ENVIRONMENT_FAILED_ON_NODE, node_id=node_id, text=text)

    def _on_timeout(self) -> None:
        self._timed_out = True
        self._kill()
