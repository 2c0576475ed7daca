"""For values that do not pickle: find the part at fault, and give its class another way."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TextIO

import cloudpickle

from roost._pickled import pickled_as, public
from roost.sdk.client import values

_MAX_FAILURES = 20


@public("roost.util")
def register_serializer(
    cls: type, *, serializer: Callable[[Any], Any], deserializer: Callable[[Any], Any]
) -> None:
    """From now on this process sends `serializer(x)`, and the receiver calls `deserializer`."""
    if not (isinstance(cls, type) and callable(serializer) and callable(deserializer)):
        raise TypeError("register_serializer takes a class and two functions")
    cloudpickle.Pickler.dispatch_table[cls] = lambda value: (deserializer, (serializer(value),))


@public("roost.util")
def deregister_serializer(cls: type) -> None:
    cloudpickle.Pickler.dispatch_table.maps[0].pop(cls, None)


@pickled_as("FailureTuple")
@dataclass(frozen=True, eq=False)
class FailureTuple:
    """A part that does not pickle, and the names that lead to it."""

    obj: Any
    path: tuple[str, ...]
    parent: Any


@public("roost.util")
def inspect_serializability(
    base_obj: Any, name: str | None = None, depth: int = 3, print_file: TextIO | None = None
) -> tuple[bool, set[FailureTuple]]:
    """Whether a value can be sent, and if not, its parts at fault down to `depth`. Prints them."""
    name = name or getattr(base_obj, "__name__", type(base_obj).__name__)
    failures = set()
    for failure in _failures(FailureTuple(base_obj, (name,), None), depth):
        failures.add(failure)
        where, kind = " -> ".join(failure.path), type(failure.obj).__name__
        print(f"{where}: this {kind} cannot be serialized", file=print_file)
        if len(failures) == _MAX_FAILURES:
            break
    if not failures:
        print(f"{name} can be serialized", file=print_file)
    return not failures, failures


def _failures(part: FailureTuple, depth: int) -> Iterator[FailureTuple]:
    with contextlib.suppress(Exception):
        values.dump(part.obj, part.path[-1])
        return
    blamed = False
    for name, inner in _parts_of(part.obj).items() if depth > 0 else ():
        for failure in _failures(FailureTuple(inner, (*part.path, str(name)), part.obj), depth - 1):
            blamed = True
            yield failure
    if not blamed:
        yield part


def _parts_of(value: object) -> Mapping[Any, Any]:
    if inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        return {**used.globals, **used.nonlocals}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | set | frozenset):
        return dict(enumerate(value))
    fields = getattr(value, "__dict__", {})
    return {name: part for name, part in fields.items() if name not in ("__dict__", "__weakref__")}
