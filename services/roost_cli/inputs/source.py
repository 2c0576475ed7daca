"""Where a command's cluster comes from. It is apart from the readers, which are slow to load."""

from pathlib import Path
from typing import NamedTuple

from roost.core.model.errors import InvalidInput


class Source(NamedTuple):
    file: Path
    prices: Path | None = None
    # A cluster's name, or its number from 1.
    pick: str | None = None


def optional_source(file: Path | None, prices: Path | None, pick: str | None) -> Source | None:
    if file is not None:
        return Source(file, prices, pick)
    if prices is not None or pick is not None:
        raise InvalidInput(f"--{'prices' if prices else 'pick'} needs --cluster FILE")
    return None
