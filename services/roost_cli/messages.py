"""Errors, warnings and JSON: the output that needs no layout, and so no heavy import."""

import json
import re
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from google.protobuf.message import Message

# Control characters, and those that reorder text or end a line.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Users' names and commands can hold terminal escapes, which must show and not act."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


def report_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def to_json(message: "Message") -> dict[str, Any]:
    """Unlike protobuf's own mapping: every field is there, and every number is a number."""
    content: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        unset = field.has_presence and not message.HasField(field.name)
        content[field.name] = None if unset else _plain(getattr(message, field.name))
    return content


def _plain(value: Any) -> object:
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, str | int):
        return value
    if hasattr(value, "ListFields"):
        return to_json(value)
    if hasattr(value, "items"):
        return {key: _plain(entry) for key, entry in sorted(value.items())}
    return [_plain(entry) for entry in value]
