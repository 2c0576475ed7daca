"""A message of the public API as the commands and the dashboard give it in JSON."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from google.protobuf.message import Message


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
