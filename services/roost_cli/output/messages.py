"""Prints errors, warnings and JSON. These need no layout, so this does not import Rich."""

import json
import sys

from roost.core.model.escapes import escaped


def warn(message: str) -> None:
    print(f"warning: {escaped(message)}", file=sys.stderr)


def report_error(message: str) -> None:
    print(f"error: {escaped(message)}", file=sys.stderr)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))
