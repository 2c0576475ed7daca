"""Says why a name of Ray's is missing, and can keep a record of each such look-up.

Libraries swallow some failed look-ups, so the record is the only way to see those.
"""

import os
import sys
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from roost._unsupported import refusal
from roost.ray_compat import wheel
from roost.ray_compat.versions import requirement

# Names a file, to which each refusal adds a line: the name, a tab, and the code that asked.
RECORD_VARIABLE = "ROOST_REFUSED_NAMES_FILE"


def refuse(name: str) -> str:
    """Note that the module or attribute at this path was asked for, and return why it is absent."""
    if path := os.environ.get(RECORD_VARIABLE):
        with open(path, "a", encoding="utf-8") as record:
            record.write(f"{name}\t{_asker()}\n")
    if (root := wheel.allowed_root(name)) and not wheel.find():
        return (
            f"{root} loads from Ray's wheel, which {sys.executable} does not have: "
            f"install {requirement(wheel.LIBRARIES.get(root, 'ray'))}, here and on every node"
        )
    return refusal(name)


class StandIn:
    """The base of an object that has a few members of one of Ray's, and refuses the others."""

    # Where programs find Ray's object.
    ray_path: str

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(name if is_special(name) else refuse(f"{self.ray_path}.{name}"))


def is_special(name: str) -> bool:
    """True for a name such as `__wrapped__`, for which Python's own tools probe any object."""
    return name.startswith("__") and name.endswith("__")


def _asker() -> str:
    """Return the file and line of the innermost code outside the hook and the import system."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("roost.ray_compat.", "importlib", "_frozen_importlib")
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
