"""Matches names that have parts, such as `shop/Model#3f2a`.

With this, `why` and `history` find all the things whose names share a part.
"""

import re

_SEPARATOR = re.compile("[/#]")


def has_part(name: str, part: str) -> bool:
    """True if `part` is the whole name, or a run of its pieces between `/` and `#`.

    A piece that is a list, as in `shop/Cart,Model#import`, also stands for each of its members.
    """
    wanted = _SEPARATOR.split(part)
    if not part or wanted[-1] not in name:
        return False
    meanings = [(piece, *piece.split(",")) for piece in _SEPARATOR.split(name)]
    return any(
        all(piece in meanings[start + offset] for offset, piece in enumerate(wanted))
        for start in range(len(meanings) - len(wanted) + 1)
    )


def is_called(name: str, query: str) -> bool:
    """True if a query matches the name of some work. A method is also found without its class."""
    return has_part(name, query) or name.endswith(f".{query}")
