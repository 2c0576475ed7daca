"""Converts a message of the public API to the JSON that the commands and the dashboard give out."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from google.protobuf.message import Message


def to_json(message: "Message") -> dict[str, Any]:
    """Return a message as plain dicts and lists.

    Unlike protobuf's own mapping, every field is present and every number is a number.
    """
    content: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        unset = field.has_presence and not message.HasField(field.name)
        content[field.name] = None if unset else _to_json_value(getattr(message, field.name))
    return content


def _to_json_value(value: Any) -> object:
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, str | int | bytes):
        return value
    if hasattr(value, "ListFields"):
        return to_json(value)
    if hasattr(value, "items"):
        return {key: _to_json_value(entry) for key, entry in sorted(value.items())}
    return [_to_json_value(entry) for entry in value]
