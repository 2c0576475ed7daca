"""How a command ends when a signal tells it to."""

import os
import signal
import sys
from typing import NoReturn


class Terminated(SystemExit):
    """SIGTERM's counterpart to KeyboardInterrupt, so that clean-up runs for both."""


def raise_on_terminate() -> None:
    def terminate(number: int, frame: object) -> NoReturn:
        raise Terminated(exit_status(-number))

    signal.signal(signal.SIGTERM, terminate)


def exit_status(returncode: int) -> int:
    """As a shell reports it: 128 plus the signal, for a process that one ended."""
    return returncode if returncode >= 0 else 128 - returncode


def become(command: list[str]) -> NoReturn:
    """Replace this process, so that signals and the exit status need no go-between."""
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(command[0], command)
