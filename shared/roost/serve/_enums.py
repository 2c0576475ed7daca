"""Internal. The base of Serve's public enums."""

from enum import Enum


class TextEnum(str, Enum):  # noqa: UP042 (a StrEnum would print otherwise than Ray's do)
    pass
