"""Prints Roost's own messages, and workers' output, in a user's process.

Nothing here raises, and control characters in names are escaped so that they cannot act on a
terminal.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from roost.core.model.escapes import escaped

# Surrounds the printing of a worker's output, and gives the part of it to print, if any. Under
# `--as-ray` it draws progress bars.
around_output: Callable[[str], AbstractContextManager[str | None]] = contextlib.nullcontext


def say(*lines: str) -> None:
    """Print one of Roost's own messages on stderr."""
    _write(sys.stderr, "roost: " + "".join(f"{escaped(line)}\n" for line in lines))


def relay(source: str, text: str, stderr: bool) -> None:
    """Print a worker's output under its name. The text keeps the colours that its program chose."""
    stream = sys.stderr if stderr else sys.stdout
    prefix = f"({escaped(source)})"
    with contextlib.suppress(Exception):
        if stream.isatty() and not os.environ.get("NO_COLOR"):
            prefix = f"\x1b[36m{prefix}\x1b[0m"
    with around_output(text) as rest:
        if rest is not None:
            _write(stream, "".join(f"{prefix} {line}\n" for line in rest.split("\n")))


def _write(stream: Any, text: str) -> None:
    """Write and flush, ignoring every error.

    The stream may be closed, missing or the user's own. The caller may be the session's reader
    thread, which must survive to deliver results.
    """
    with contextlib.suppress(Exception):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
