"""Helps with values that do not pickle: finds the part at fault, or gives its class another way."""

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
    """Have this process pickle each instance `x` of `cls` as `serializer(x)`.

    The process that receives it calls `deserializer` on that, and need not register anything.
    """
    if not (isinstance(cls, type) and callable(serializer) and callable(deserializer)):
        raise TypeError("register_serializer takes a class and two functions")
    cloudpickle.Pickler.dispatch_table[cls] = lambda value: (deserializer, (serializer(value),))


@public("roost.util")
def deregister_serializer(cls: type) -> None:
    """Undo `register_serializer` for this class, in this process."""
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
    """Check whether a value can be pickled, and print the parts of it that cannot.

    It looks `depth` levels into containers, attributes and captured variables. Returns whether the
    value pickles, and a set of the parts at fault.
    """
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
    """Yield the innermost parts that do not pickle, looking down to `depth`."""
    with contextlib.suppress(Exception):
        values.dump(part.obj, part.path[-1])
        return
    blamed = False
    inner_parts = _parts_of(part.obj) if depth > 0 else {}
    for name, inner in inner_parts.items():
        for failure in _failures(FailureTuple(inner, (*part.path, str(name)), part.obj), depth - 1):
            blamed = True
            yield failure
    if not blamed:
        yield part


def _parts_of(value: object) -> Mapping[Any, Any]:
    """Return the values directly inside this one, by name or index."""
    if inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        return {**used.globals, **used.nonlocals}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | set | frozenset):
        return dict(enumerate(value))
    fields = getattr(value, "__dict__", {})
    return {name: part for name, part in fields.items() if name not in ("__dict__", "__weakref__")}
