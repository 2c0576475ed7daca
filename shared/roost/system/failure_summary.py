"""Why a process failed, from the end of what it wrote."""

import os
from itertools import takewhile
from pathlib import Path

ERROR = "error: "
_TAIL_BYTES = 8192
_MAX_LINES = 3
_MAX_CHARS = 600


def last_words(output: str) -> str:
    """Empty if it ends in an ordinary log entry. What comes before one may be an earlier run's."""
    newest_first = (line for line in reversed(output.splitlines()) if line.strip())
    lines = list(takewhile(lambda line: not _is_log_entry(line), newest_first))
    if error := next((line for line in lines if line.startswith(ERROR)), ""):
        return error.removeprefix(ERROR)
    # This stops at a traceback's frames, which say less than the line after them.
    last = list(takewhile(lambda line: not line[0].isspace(), lines[:_MAX_LINES])) or lines[:1]
    return " / ".join(line.strip() for line in reversed(last))[-_MAX_CHARS:]


def _is_log_entry(line: str) -> bool:
    """It is JSON, of which a tail may lack the start."""
    return line.endswith("}") and not line.startswith(ERROR)


def tail_of(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
