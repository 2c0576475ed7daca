"""Parses the numbers and the NAME=AMOUNT pairs that options take."""

from collections.abc import Sequence
from decimal import Decimal

from roost.config.quantity import NUMBER, parse_quantity
from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import BYTE_RESOURCES


def number(text: str, what: str) -> Decimal:
    """Parse a finite number. `what` names the option in the error."""
    if not NUMBER.fullmatch(text):
        raise InvalidInput(f"{what} must be a finite number, not {text!r}")
    return Decimal(text)


def resources(pairs: Sequence[str], flag: str = "--resource") -> dict[str, Decimal]:
    """Parse the values of a repeated NAME=AMOUNT option. Bytes may have a suffix, as in 8Gi."""
    found: dict[str, Decimal] = {}
    for pair in pairs:
        name, _, amount = pair.rpartition("=")
        if not name:
            raise InvalidInput(f"{flag} takes NAME=AMOUNT, as in licence=1, not {pair!r}")
        if name in found:
            raise InvalidInput(f"{flag} gives {name} twice")
        parse = parse_quantity if name in BYTE_RESOURCES else number
        found[name] = parse(amount, f"{flag} {name}")
    return found
