"""Sums up in one line why a process failed, from the end of its output.

The supervisor and the providers use it to say why a service or a node has gone.
"""

import os
from itertools import takewhile
from pathlib import Path

ERROR_PREFIX = "error: "
_TAIL_BYTES = 8192
_MAX_LINES = 3
_MAX_CHARS = 600


def summarize_failure(output: str) -> str:
    """Return the error message, or else the last few lines, at the end of a process's output.

    Only lines after the last structured log entry count, as those before it may be an earlier
    run's. So the result is empty if the output ends with such an entry.
    """
    newest_first = (line for line in reversed(output.splitlines()) if line.strip())
    lines = list(takewhile(lambda line: not _is_log_entry(line), newest_first))
    for line in lines:
        if line.startswith(ERROR_PREFIX):
            return line.removeprefix(ERROR_PREFIX)
    # This stops at a traceback's frames, which say less than the line after them.
    last = list(takewhile(lambda line: not line[0].isspace(), lines[:_MAX_LINES]))
    if not last:
        last = lines[:1]
    return " / ".join(line.strip() for line in reversed(last))[-_MAX_CHARS:]


def _is_log_entry(line: str) -> bool:
    """True if the line is a JSON log entry, of which a tail may lack the start."""
    return line.endswith("}") and not line.startswith(ERROR_PREFIX)


def read_log_tail(log: Path) -> str:
    """Return the end of a log file, or "" if it cannot be read."""
    try:
        with log.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
