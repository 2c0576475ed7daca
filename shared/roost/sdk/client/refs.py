"""`ObjectRef`, and the functions that store a new object and return a reference to it."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from roost import protocol as p
from roost._pickled import pickled_as, pickled_by_value, public
from roost.protocol import ObjectId, hex_of
from roost.sdk.client import runtime, values
from roost.sdk.client.session import CountedRef, Session
from roost.sdk.client.values import pickling

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future

T = TypeVar("T", covariant=True)
pickled_by_value(T)


@public("roost")
class ObjectRef(CountedRef, Generic[T]):
    """A reference to a value in the cluster, which may not exist yet.

    `put` and `.remote()` return one. Pass it to `get`, await it, or give it to a task as an
    argument. The value is kept for as long as any reference to it exists.
    """

    __slots__ = ()

    def hex(self) -> str:
        """Return the object's id as text."""
        return hex_of(self._id)

    def binary(self) -> bytes:
        """Return the object's id as bytes."""
        return bytes.fromhex(self.hex())

    @staticmethod
    def nil() -> "ObjectRef[Any]":
        """Return the reference that names no object, for use as a placeholder."""
        return _NIL

    def is_nil(self) -> bool:
        """True for the reference that `nil` returns."""
        return self is _NIL

    def future(self) -> "Future[T]":
        """Return a `concurrent.futures.Future` of the value."""
        # Most workers never need `concurrent.futures` or asyncio.
        from roost.sdk.client.futures import as_future

        return as_future(self)

    def as_future(self) -> "asyncio.Future[T]":
        """Return an asyncio future of the value, on the current event loop."""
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
            # Roost cannot follow a pickle that the user makes, so the object stays while this
            # process does.
            self._session.keep(self)
        else:
            pickling.found.append(self)
        return _restore, (self._id,)


class _NilRef(ObjectRef[Any]):
    """The class of `ObjectRef.nil()`, which belongs to no session."""

    __slots__ = ()

    def __init__(self) -> None:
        self._id = "/" + "f" * 28

    def __getattr__(self, name: str) -> Any:
        if name == "_session":
            raise ValueError("the nil ObjectRef names no object")
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectRef.nil, ()


_NIL = _NilRef()


class UncountedRef:
    """Pickles as an ObjectRef, for an object that this process has no reference to."""

    __slots__ = ("_id",)

    def __init__(self, object_id: ObjectId) -> None:
        self._id = object_id

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._id,)


@pickled_as("object_ref_v1")
def _restore(object_id: ObjectId) -> ObjectRef[Any]:
    """Unpickle a reference. It is counted in this process's session, which may connect first."""
    return ObjectRef(object_id, runtime.session())


def put_pickled(session: Session, pickled: values.Pickled) -> ObjectRef[Any]:
    """Store a pickle as a new object, which this process's home owns."""
    return put_value(session, values.store(session, pickled, session.home))


def put_value(session: Session, value: p.Value) -> ObjectRef[Any]:
    """Make a new object of a value that is ready to send."""
    ref: ObjectRef[Any] = ObjectRef(session.new_id(), session, is_new=True)
    session.send(p.Put(ref._id, value))
    return ref
