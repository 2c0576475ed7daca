"""The base class of Serve's public enums."""

from enum import Enum


class TextEnum(str, Enum):  # noqa: UP042 (a StrEnum would print otherwise than Ray's do)
    """An enum whose members equal their strings, and print as `Class.MEMBER`, as Ray's do."""
