"""Findings: the likely mistakes that a reader reports about a file, each with its line and fix."""

from dataclasses import dataclass
from enum import StrEnum

from roost.config.value import YamlValue


class Severity(StrEnum):
    """How serious a finding is. A file with an error can be shown, but not run."""

    WARNING = "warning"
    ERROR = "error"


@dataclass(frozen=True)
class Finding:
    """A likely mistake in a file that can still be read."""

    severity: Severity
    line: int
    message: str
    fix: str


def warning(location: YamlValue, message: str, fix: str) -> Finding:
    """Return a warning on the line of `location`."""
    return Finding(Severity.WARNING, location.line, message, fix)


def error_finding(location: YamlValue, message: str, fix: str) -> Finding:
    """Return an error on the line of `location`."""
    return Finding(Severity.ERROR, location.line, message, fix)
