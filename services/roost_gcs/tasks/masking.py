"""Hides the cluster's secrets in the exceptions that a reply quotes.

The dashboard's read-only key may read those, and must not get the token from one.
"""

from collections.abc import Iterable
from typing import TypeVar

from google.protobuf.message import Message

M = TypeVar("M", bound=Message)

# The fields of the public API that may hold what a program has raised.
_QUOTING_FIELDS = frozenset({"description", "detail", "error", "traceback"})


def masked(reply: M, secrets: Iterable[str]) -> M:
    """Put asterisks in place of each secret, at any depth of a reply, and return that reply."""
    # Few replies have one, and to serialise a large one is much quicker than to walk it.
    data = reply.SerializeToString()
    for secret in secrets:
        if secret.encode() in data:
            _mask(reply, secret)
    return reply


def _mask(message: Message, secret: str) -> None:
    for field, value in message.ListFields():
        if isinstance(value, str):
            if field.name in _QUOTING_FIELDS:
                setattr(message, field.name, value.replace(secret, "*" * len(secret)))
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for each in [value] if isinstance(value, Message) else value:
                _mask(each, secret)
