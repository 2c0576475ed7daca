"""Names the files that a command reads its cluster from.

This is apart from `cluster_file`, which is slow to import, because every command loads it.
"""

from pathlib import Path
from typing import NamedTuple

from roost.core.model.errors import InvalidInput


class ClusterSource(NamedTuple):
    """A cluster file, with the values of --prices, --pick and --queues."""

    file: Path
    prices: Path | None = None
    # A cluster's name, or its number from 1.
    pick: str | None = None
    queues: Path | None = None


def optional_source(
    file: Path | None, prices: Path | None, pick: str | None, queues: Path | None = None
) -> ClusterSource | None:
    """Return the source for a command whose --cluster is optional, or None without it."""
    if file is not None:
        return ClusterSource(file, prices, pick, queues)
    for name, value in {"prices": prices, "pick": pick, "queues": queues}.items():
        if value is not None:
            raise InvalidInput(f"--{name} needs --cluster FILE")
    return None
