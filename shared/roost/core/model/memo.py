"""A cache for the methods of a short-lived object, which is freed with it."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar, TypeVarTuple

S = TypeVar("S")
R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")


def memoized(method: Callable[[S, *Arguments], R]) -> Callable[[S, *Arguments], R]:
    """Cache a method's results on its object, by their positional arguments.

    `functools.cache(self.method)` would make a reference cycle, and the services seldom run the
    collector on old objects.
    """
    name = f"{method.__name__}_results"

    @wraps(method)
    def cached(self: S, *arguments: *Arguments) -> R:
        results: dict[tuple[*Arguments], R] = vars(self).setdefault(name, {})
        if arguments not in results:
            results[arguments] = method(self, *arguments)
        return results[arguments]

    return cached
