"""Makes SIGTERM run a command's clean-up, and passes on how a child process ended."""

import os
import signal
import sys
from typing import NoReturn


class Terminated(SystemExit):
    """SIGTERM's counterpart to KeyboardInterrupt, so that clean-up runs for both."""


def raise_on_terminate() -> None:
    """Make SIGTERM raise `Terminated` in the main thread."""

    def terminate(number: int, frame: object) -> NoReturn:
        raise Terminated(exit_status(-number))

    signal.signal(signal.SIGTERM, terminate)


def exit_status(returncode: int) -> int:
    """Return the status that a shell would report: 128 plus the signal, if one ended it."""
    return returncode if returncode >= 0 else 128 - returncode


def replace_process(command: list[str]) -> NoReturn:
    """Run the command in place of this process, so that it gets signals directly."""
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(command[0], command)
