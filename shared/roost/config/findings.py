"""What a reader has to say about a file, and where."""

from dataclasses import dataclass
from enum import StrEnum

from roost.core.model.errors import InvalidInput


class Severity(StrEnum):
    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True)
class Finding:
    """A likely mistake in a file that can still be read."""

    severity: Severity
    line: int
    message: str
    fix: str


class Unreadable(InvalidInput):
    """A file cannot be read. `line` is None when the fault is the whole file's."""

    def __init__(self, source: str, line: int | None, cause: str) -> None:
        super().__init__(f"{source}:{line}: {cause}" if line else f"{source}: {cause}")
        self.line = line
        self.cause = cause
