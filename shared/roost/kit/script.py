"""The shell script that starts a node, and the reader of its failures. Providers use both."""

import re
import shlex
from importlib import resources

from roost.internal.causes_pb2 import Cause
from roost.kit.bootstrap import CONTAINER_FOLDER

# Where a container has the text of `roost_command`. Nearly every image has this folder on its PATH.
COMMAND_PATH = "/usr/local/bin/roost"
# The home of a user whom the image does not know is `/`. With this folder writable, the bootstrap
# can put Roost in that user's site-packages.
UNKNOWN_USERS_PACKAGES = "/.local"

_CODES = (
    *("NO_PYTHON", "PYTHON_TOO_OLD", "PYTHON_DIFFERS", "NO_KIT", "KIT_FAILED"),
    *("TICKET_SPENT", "TICKET_EXPIRED"),
)
_FAILURE = re.compile(rf"error: the node cannot get Roost \(({'|'.join(_CODES)})\): (.*)")
_DOCSTRING_OR_COMMENT = re.compile(r'^ *(""".*?"""|#[^\n]*)?\n', re.MULTILINE | re.DOTALL)


def _code_of(file: str) -> str:
    return _DOCSTRING_OR_COMMENT.sub("", resources.files(__package__).joinpath(file).read_text())


# `python -c` puts the current folder on the path, where a user's file could shadow a module.
_PROGRAM = f"import sys; sys.path[:] = filter(None, sys.path)\n{_code_of('bootstrap.py')}"
# It takes the commands that `bootstrap` lists, and needs only a POSIX shell.
SCRIPT = f"program={shlex.quote(_PROGRAM)}\n{_code_of('bootstrap.sh')}"


def raylet_command(arguments: list[str]) -> list[str]:
    """Return the command by which a container gets its kit, and then runs a raylet."""
    return ["/bin/sh", "-c", SCRIPT, "roost", "start", CONTAINER_FOLDER, "roost_raylet", *arguments]


def roost_command(address: str = "") -> str:
    """Return the script that is `roost` for `kubectl exec` and `docker exec`."""
    return (
        f'#!/bin/sh\n[ "$ROOST_ADDRESS" ] || export ROOST_ADDRESS={shlex.quote(address)}\n'
        f'exec {CONTAINER_FOLDER}/kit/run roost_cli "$@"\n'
    )


def failure_cause(output: str) -> Cause | None:
    """Return why the script failed, given the end of a node's output, or None if it did not."""
    if not (found := _FAILURE.findall(output)):
        return None
    code, text = found[-1]
    return Cause(code=Cause.Code.Value(code), text=text.strip())
