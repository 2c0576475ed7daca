"""Decodes the bytes of a user's file, for the readers here and for runtime environments."""

import json

from roost.config.errors import Unreadable


def decode(content: bytes, source: str) -> str:
    """Return the text of a file in UTF-8, UTF-16 or UTF-32, told apart as JSON and YAML specify."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise Unreadable(source, line, "this is not UTF-8 text: save the file as UTF-8") from None
