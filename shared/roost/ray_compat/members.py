"""Adds to Roost's classes the private members that Ray's have, and that its libraries use.

Every worker of an `--as-ray` job runs `add_all`, so a member imports what it needs when it is used.
"""

from collections.abc import Callable
from typing import Any

from roost.ray_compat import progress_bars
from roost.sdk.api import ids
from roost.sdk.api.actor_handles import ActorHandle, ActorMethod
from roost.sdk.api.actors import ActorClass
from roost.sdk.api.functions import RemoteFunction
from roost.sdk.api.runtime_context import RuntimeContext
from roost.sdk.client import printing
from roost.sdk.client.refs import ObjectRef

_NIL_HEX = "f" * 32
# The length of what `Session.new_id` makes. A task's further results and its items add digits.
_TASK_ID_DIGITS = 28


class _IDMembers:
    """Members of every kind of id."""

    @classmethod
    def nil(cls: Any) -> Any:
        """Return the id that names nothing."""
        return cls(_NIL_HEX)

    def is_nil(self: Any) -> bool:
        return bool(self.hex() == _NIL_HEX)


class _ObjectRefMembers:
    """The private members of an ObjectRef."""

    def task_id(self: Any) -> ids.TaskID:
        """Return the id of the task that makes the object. A `put` counts as a task of its own."""
        return ids.TaskID(self.hex()[:_TASK_ID_DIGITS])

    def _on_completed(self: Any, callback: Callable[[Any], object]) -> Any:
        """Have another thread call `callback` with the value or the error, and return this."""

        def on_done(future: Any) -> None:
            error = future.exception()
            callback(future.result() if error is None else error)

        self.future().add_done_callback(on_done)
        return self


class _ActorHandleMembers:
    """The private members of an ActorHandle."""

    @property
    def _ray_actor_id(self: Any) -> Any:
        return self._actor_id


class _RemoteCallMembers:
    """The private members of a remote function, an actor class and an actor's method."""

    def _remote(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        """Make a call with options, as programs did before Ray had `.options()`."""
        given = {name: value for name, value in options.items() if value is not None}
        return self.options(**given).remote(*args or (), **kwargs or {})


class _RuntimeContextMembers:
    """Members of what `get_runtime_context` returns."""

    @property
    def worker(self) -> Any:
        from roost.ray_compat.adapter._private.worker import global_worker

        return global_worker


_MEMBERS: dict[type, type] = {
    ids._ID: _IDMembers,
    ActorHandle: _ActorHandleMembers,
    ObjectRef: _ObjectRefMembers,
    RuntimeContext: _RuntimeContextMembers,
    **dict.fromkeys((RemoteFunction, ActorClass, ActorMethod), _RemoteCallMembers),
}


def add_all() -> None:
    """Copy the members of each class here to the class of Roost's that it extends."""
    printing.around_output = progress_bars.around_output
    for target, members in _MEMBERS.items():
        for name, member in vars(members).items():
            if not name.startswith("__"):
                setattr(target, name, member)
