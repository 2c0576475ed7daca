"""Finds the known word that a misspelt one was meant to be, for "did you mean" in messages."""

import difflib
from collections.abc import Collection


def closest(word: str, known: Collection[str], cutoff: float = 0.75) -> str | None:
    """Return the known word that is most like `word`, ignoring case, or None if none is close."""
    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None
