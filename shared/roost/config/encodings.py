"""Turns the bytes of a user's file into text."""

import json

from roost.config.findings import Unreadable


def decode(content: bytes, source: str) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, told apart as JSON and YAML specify."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise Unreadable(source, line, "this is not UTF-8 text: save the file as UTF-8") from None
