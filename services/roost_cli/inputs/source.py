"""Names the files that a command reads its cluster from.

This is apart from `cluster_file`, which is slow to import, because every command loads it.
"""

from pathlib import Path
from typing import NamedTuple

from roost.core.model.errors import InvalidInput


class ClusterSource(NamedTuple):
    """A cluster file, with the values of --prices and --pick."""

    file: Path
    prices: Path | None = None
    # A cluster's name, or its number from 1.
    pick: str | None = None


def optional_source(
    file: Path | None, prices: Path | None, pick: str | None
) -> ClusterSource | None:
    """Return the source for a command whose --cluster is optional, or None without it."""
    if file is not None:
        return ClusterSource(file, prices, pick)
    if prices is not None or pick is not None:
        raise InvalidInput(f"--{'prices' if prices else 'pick'} needs --cluster FILE")
    return None
