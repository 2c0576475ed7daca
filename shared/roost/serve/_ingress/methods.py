"""Recognises which of an ASGI application's functions are methods of an ingress class."""

import inspect
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple


class FirstArgument(Enum):
    """What a method takes as its first argument."""

    INSTANCE = auto()
    CLASS = auto()
    NONE = auto()


class IngressMethod(NamedTuple):
    """How a function belongs to the ingress class."""

    first_argument: FirstArgument
    # The index of its class in the method resolution order, so a subclass's method has a lower one.
    rank: int
    # The method that overrides it in a subclass, if any does.
    override: Any = None


class IngressMethods:
    """Looks up functions among the methods of a class and its bases.

    A framework's decorators see each method as a plain function, before its class exists.
    """

    def __init__(self, cls: type, class_names: frozenset[str]) -> None:
        """`class_names` are the qualified names of the class and its bases before any pickling."""
        self._bases = cls.__mro__
        self._class_names = class_names | {base.__qualname__ for base in self._bases}

    def find(self, function: object) -> IngressMethod | None:
        """Return how `function` belongs to the class, or None if it is not one of its methods."""
        if not inspect.isfunction(function):
            return None
        is_named = function.__qualname__.rpartition(".")[0] in self._class_names
        if not is_named and not takes_self(function):
            return None
        for rank, base in enumerate(self._bases):
            for name, member in vars(base).items():
                if any(each is function for each in functions_in(member)):
                    return IngressMethod(
                        _first_argument_of(member), rank, self._override(name, rank)
                    )
        # A later method of the same name, or a decorator, has taken its place in the class.
        return IngressMethod(FirstArgument.INSTANCE, len(self._bases)) if is_named else None

    def _override(self, name: str, rank: int) -> Any:
        """Return the function that a subclass of the base at `rank` has under `name`, or None."""
        for base in self._bases[:rank]:
            if name in vars(base):
                member = vars(base)[name]
                return member if inspect.isfunction(member) else None
        return None


def takes_self(function: object) -> bool:
    """True for a function whose first parameter is named `self`."""
    if not inspect.isfunction(function):
        return False
    return next(iter(inspect.signature(function).parameters), None) == "self"


def functions_in(member: Any) -> Iterator[Any]:
    """Yield a class's member, and then each function that its decorators have wrapped."""
    while inspect.isfunction(member) or isinstance(member, staticmethod | classmethod):
        yield member
        member = getattr(member, "__wrapped__", None)


def _first_argument_of(member: object) -> FirstArgument:
    if isinstance(member, staticmethod):
        return FirstArgument.NONE
    return FirstArgument.CLASS if isinstance(member, classmethod) else FirstArgument.INSTANCE
