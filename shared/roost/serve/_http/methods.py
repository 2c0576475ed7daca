"""Tells which of an application's functions are methods of an ingress class."""

import inspect
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple


class Receiver(Enum):
    """What a method takes as its first argument."""

    INSTANCE = auto()
    CLASS = auto()
    NOTHING = auto()


class Method(NamedTuple):
    receiver: Receiver
    # The place of its class in the order of bases, so a subclass's method has a lower one.
    rank: int
    # The method that a subclass has put in its place.
    override: Any = None


class Methods:
    """A framework's decorators see each method as a plain function, before its class exists."""

    def __init__(self, cls: type, owners: frozenset[str]) -> None:
        """`owners` has the qualified names of the class and its bases from before any pickling."""
        self._bases = cls.__mro__
        self._owners = owners | {base.__qualname__ for base in self._bases}

    def find(self, function: object) -> Method | None:
        if not inspect.isfunction(function):
            return None
        is_named = function.__qualname__.rpartition(".")[0] in self._owners
        if not is_named and not takes_self(function):
            return None
        for rank, base in enumerate(self._bases):
            for name, member in vars(base).items():
                if any(each is function for each in functions_in(member)):
                    return Method(_receiver_of(member), rank, self._override(name, rank))
        # A later method of the same name, or a decorator, has taken its place in the class.
        return Method(Receiver.INSTANCE, len(self._bases)) if is_named else None

    def _override(self, name: str, rank: int) -> Any:
        members = (vars(base)[name] for base in self._bases[:rank] if name in vars(base))
        return member if inspect.isfunction(member := next(members, None)) else None


def takes_self(function: object) -> bool:
    return inspect.isfunction(function) and [*inspect.signature(function).parameters][:1] == [
        "self"
    ]


def functions_in(member: Any) -> Iterator[Any]:
    """A class's member, and the functions that its decorators have wrapped."""
    while inspect.isfunction(member) or isinstance(member, staticmethod | classmethod):
        yield member
        member = getattr(member, "__wrapped__", None)


def _receiver_of(member: object) -> Receiver:
    if isinstance(member, staticmethod):
        return Receiver.NOTHING
    return Receiver.CLASS if isinstance(member, classmethod) else Receiver.INSTANCE
