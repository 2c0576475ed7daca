"""A type in the schema of Train's runs, for a field that only Ray's dashboard fills in."""

from typing import Any

__all__ = ["JobDetails"]

JobDetails = dict[str, Any]
