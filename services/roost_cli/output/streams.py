"""Keeps terminal escapes out of all text that a command writes, whichever code writes it.

That includes Typer's usage errors, warnings and tracebacks. Two things go around the guard: the
styles of `display`, whose console escapes the text itself, and what `logs` and `submit` show of a
job's own output.
"""

import io
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from roost.core.model.escapes import escaped


class _EscapingStream:
    """A text stream that escapes control characters before it writes them."""

    def __init__(self, stream: TextIO) -> None:
        self.unguarded = stream

    def write(self, text: str) -> int:
        self.unguarded.write(escaped(text, keep="\n\t"))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unguarded, name)


def guard_streams() -> None:
    """Replace `sys.stdout` and `sys.stderr` with streams that escape what is written."""
    for name in ("stdout", "stderr"):
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
            setattr(sys, name, _EscapingStream(stream))


def unguarded(stream: TextIO) -> TextIO:
    """Return the stream itself, for a writer that escapes users' text and then adds styles."""
    return getattr(stream, "unguarded", stream)
