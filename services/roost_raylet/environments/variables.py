"""Expands the `env_vars` of a runtime environment, against the raylet's own variables."""

import os
import re
from collections.abc import Iterable

from roost import protocol as p

# Stands for the working_dir until that is unpacked. No variable can contain this character.
_WORKING_DIR_PLACEHOLDER = "\0"
_VARIABLE = re.compile(r"\$(?:(\w+)|\{([^}]*)\})", re.ASCII)
_UNSET_VARIABLE = re.compile(r"\$\{[A-Z0-9_]+\}")


def expand_variables(environment: p.Environment) -> dict[str, str]:
    """Return an environment's variables, with their references to other variables expanded.

    As in Ray, a value may refer to those before it, and to the node's own. One that names the
    working_dir is not complete until it has passed `with_working_dir`.
    """
    variables: dict[str, str] = {}

    def value_of(found: re.Match[str]) -> str:
        name = found[1] or found[2]
        if name == p.WORKING_DIR_VARIABLE and environment.working_dir:
            return variables.get(name, _WORKING_DIR_PLACEHOLDER)
        return variables.get(name, os.environ.get(name, found[0]))

    for name, text in environment.env_vars.items():
        is_literal = name in environment.literal_vars
        variables[name] = (
            text if is_literal else _UNSET_VARIABLE.sub("", _VARIABLE.sub(value_of, text))
        )
    return variables


def with_working_dir(variables: Iterable[tuple[str, str]], folder: str) -> dict[str, str]:
    """Return variables from `expand_variables`, with the working_dir's folder filled in."""
    return {name: text.replace(_WORKING_DIR_PLACEHOLDER, folder) for name, text in variables}
