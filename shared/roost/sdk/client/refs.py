"""References to objects, and how pickling finds the ones inside a value."""

import threading
from collections.abc import Generator
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from roost._pickled import pickled_as, public
from roost.protocol import ObjectId, hex_of

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

    from roost.sdk.client.session import Session

T = TypeVar("T", covariant=True)


class _Pickling(threading.local):
    # Set while Roost itself pickles a value on this thread.
    found: "list[ObjectRef[Any]] | None" = None


pickling = _Pickling()


@public("roost")
class ObjectRef(Generic[T]):
    """Stands for a value that may not exist yet, and keeps it alive."""

    # Python swallows a KeyboardInterrupt that lands in a `__del__` written in Python, which would
    # lose a Ctrl-C or a `cancel`. So each reference has a finaliser that runs no bytecode.
    __slots__ = ("__del__", "__weakref__", "_id", "_session")

    def __init__(self, object_id: ObjectId, session: "Session") -> None:
        """Internal. The session has counted this reference already."""
        self._id = object_id
        self._session = session
        self.__del__ = MethodType(session.dropped.put, object_id)

    def hex(self) -> str:
        return hex_of(self._id)

    def binary(self) -> bytes:
        return bytes.fromhex(self.hex())

    def future(self) -> "Future[T]":
        from roost.sdk.client.futures import as_future

        return as_future(self)

    def as_future(self) -> "asyncio.Future[T]":
        import asyncio

        return asyncio.wrap_future(self.future())

    def __await__(self) -> Generator[Any, None, T]:
        return self.as_future().__await__()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectRef) and other._id == self._id

    def __hash__(self) -> int:
        return hash(self._id)

    def __repr__(self) -> str:
        return f"ObjectRef({self.hex()})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if pickling.found is None:
            # Nothing can follow a user's own pickle, so the object stays while this process does.
            self._session.keep(self)
        else:
            pickling.found.append(self)
        return _restore, (self._id,)


@pickled_as("object_ref_v1")
def _restore(object_id: ObjectId) -> ObjectRef[Any]:
    from roost.sdk.client.runtime import session

    return session().hold(object_id)
