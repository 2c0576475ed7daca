"""Writes to a worker's stdout and stderr, whatever the user's code has done to them."""

import contextlib
import sys

from roost.core.model.escapes import escaped
from roost.protocol.wire import printable


def flush_output() -> None:
    """Flush both streams. The user's code may have closed, replaced or deleted either."""
    for name in ("stdout", "stderr"):
        try:  # noqa: SIM105 (`suppress` costs more than the flush)
            getattr(sys, name).flush()
        except BaseException:
            pass


def print_error(text: str) -> None:
    """Write to the process's stderr, whatever the user's code has done to `sys.stderr`."""
    flush_output()
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(escaped(f"{printable(text)}\n", keep="\n\t").encode())
