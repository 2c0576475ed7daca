"""Configures structlog for a service's process: its level, its format and its output to stderr."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

import structlog
from structlog.typing import EventDict, Processor

from roost.core.model.errors import InvalidInput
from roost.core.model.escapes import escaped

LOG_LEVEL_VARIABLE = "ROOST_LOG_LEVEL"
_LEVELS = ("debug", "info", "warning", "error")
_copies: list[Callable[[str], None]] = []


def configure_logging(role: str) -> None:
    """Log one line for each entry to stderr: coloured for a terminal, and JSON otherwise."""
    level = os.environ.get(LOG_LEVEL_VARIABLE, "info").lower()
    if level not in _LEVELS:
        raise InvalidInput(f"{LOG_LEVEL_VARIABLE} is {level!r}; choose one of {', '.join(_LEVELS)}")
    renderers: list[Processor]
    if sys.stderr.isatty():
        console = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
        renderers = [_escape_values, console]
    else:
        renderers = [structlog.processors.JSONRenderer()]
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            # A plain traceback: one that shows local variables could show a secret.
            structlog.processors.format_exc_info,
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _StderrLogger(),
        cache_logger_on_first_use=True,
    )
    structlog.contextvars.bind_contextvars(service=role)


@contextlib.contextmanager
def copying_lines(take: Callable[[str], None]) -> Iterator[None]:
    """Within the block, also give each line of the log to `take`, on the thread that logs it."""
    _copies.append(take)
    try:
        yield
    finally:
        _copies.remove(take)


def _escape_values(_logger: object, _level: str, entry: EventDict) -> EventDict:
    """Escape control characters, as users' names are logged and a terminal would act on them."""
    safe = dict(entry)
    for key, value in entry.items():
        if isinstance(value, str):
            safe[key] = escaped(value, keep="\n" if key == "exception" else "")
    return safe


class _StderrLogger:
    """A logger that drops a line that it cannot write, so a full disk does not stop a service."""

    def _write(self, line: str) -> None:
        for take in _copies:
            take(line)
        with contextlib.suppress(OSError):
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()

    debug = info = warning = error = critical = exception = _write
