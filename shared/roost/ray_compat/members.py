"""Adds to Roost's classes the private members that Ray's have, and that its libraries use.

Every worker of an `--as-ray` job runs `add_all`, so a member imports what it needs when it is used.
"""

from typing import Any

from roost.sdk.api import ids
from roost.sdk.api.runtime_context import RuntimeContext

_NIL_HEX = "f" * 32


class _IDMembers:
    @classmethod
    def nil(cls: Any) -> Any:
        """Return the id that names nothing."""
        return cls(_NIL_HEX)

    def is_nil(self: Any) -> bool:
        return bool(self.hex() == _NIL_HEX)


class _RuntimeContextMembers:
    @property
    def worker(self) -> Any:
        from roost.ray_compat.adapter._private.worker import global_worker

        return global_worker

    def get_task_function_name(self: Any) -> Any:
        """Return the running task's name, which is its function's unless an option gave another."""
        return self.get_task_name()


_MEMBERS: dict[type, type] = {
    ids._ID: _IDMembers,
    RuntimeContext: _RuntimeContextMembers,
}


def add_all() -> None:
    """Copy the members of each class here to the class of Roost's that it extends."""
    for target, members in _MEMBERS.items():
        for name, member in vars(members).items():
            if not name.startswith("__"):
                setattr(target, name, member)
