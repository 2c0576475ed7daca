"""Errors, warnings and JSON: the output that needs no layout, and so no heavy import."""

import json
import re
import sys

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
