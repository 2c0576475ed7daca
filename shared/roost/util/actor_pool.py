"""`ActorPool`, which shares a stream of work among a set of actors."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from roost.exceptions import ActorDiedError, RayTaskError
from roost.sdk.api import objects
from roost.sdk.api.actor_handles import ActorHandle
from roost.sdk.client.refs import ObjectRef

__all__ = ["ActorPool"]

V = TypeVar("V")


class _Call(NamedTuple):
    """A call that has been made, and whose result has not been taken."""

    actor: ActorHandle[Any]
    # This is a list for a method with several results.
    result: ObjectRef[Any] | list[ObjectRef[Any]]

    @property
    def ref(self) -> ObjectRef[Any]:
        return self.result[0] if isinstance(self.result, list) else self.result


class _Unmade(NamedTuple):
    """Queued work whose call could not be made. Its error takes the place of its result."""

    error: Exception


class ActorPool:
    """A set of actors that share a stream of work.

    Work is given as `fn(actor, value)`, which makes the call and returns its reference, as in
    `pool.map(lambda actor, n: actor.double.remote(n), [1, 2, 3])`. Each actor has one call at a
    time, and gets the next when that one's result is taken.

    An actor that is found dead leaves the pool. While that leaves the pool empty, each queued
    item's result is that actor's error.
    """

    # The error of the last actor to die. The default is on the class, as a pool that an earlier
    # release pickled lacks the attribute.
    _death: ActorDiedError | None = None

    def __init__(self, actors: Iterable[ActorHandle[Any]]) -> None:
        self._idle = list(actors)
        self._queued: deque[tuple[Callable[[Any, Any], Any], Any]] = deque()
        # The calls whose results have not been taken, oldest first.
        self._calls: deque[_Call | _Unmade] = deque()

    def map(self, fn: Callable[[Any, V], Any], values: Iterable[V]) -> Iterator[Any]:
        """Submit `fn(actor, value)` for each value, and return an iterator of the results in order.

        The results of earlier calls that were not taken are lost.
        """
        self._start_over(fn, values)
        return self._results(self.get_next)

    def map_unordered(self, fn: Callable[[Any, V], Any], values: Iterable[V]) -> Iterator[Any]:
        """Do as `map` does, but give the results in the order in which they are ready."""
        self._start_over(fn, values)
        return self._results(self.get_next_unordered)

    def submit(self, fn: Callable[[Any, V], Any], value: V) -> None:
        """Call `fn(actor, value)` now, or as soon as an actor is free."""
        if not self._idle:
            self._queued.append((fn, value))
            return
        # Should `fn` raise, the actor is still in the pool.
        result = fn(self._idle[-1], value)
        self._calls.append(_Call(self._idle.pop(), result))

    def has_next(self) -> bool:
        """True if there is a result to take, even if it is not ready yet."""
        return bool(self._calls or (self._queued and self._death))

    def get_next(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """Wait for the oldest call that has not been taken, and return its result.

        Raises StopIteration if there is none, and TimeoutError after `timeout` seconds. With
        `ignore_if_timedout`, a timeout also gives that result up, and frees its actor.
        """
        return self._take(self._due()[:1], timeout, ignore_if_timedout)

    def get_next_unordered(
        self, timeout: float | None = None, ignore_if_timedout: bool = False
    ) -> Any:
        """Do as `get_next` does, for whichever result is ready first."""
        return self._take(self._due(), timeout, ignore_if_timedout)

    def has_free(self) -> bool:
        """True if an actor is idle and no work is queued."""
        return bool(self._idle) and not self._queued

    def pop_idle(self) -> ActorHandle[Any] | None:
        """Take an idle actor out of the pool and return it, or return None if none is free."""
        return self._idle.pop() if self.has_free() else None

    def push(self, actor: ActorHandle[Any]) -> None:
        """Add an actor to the pool. Raises ValueError if it is there already."""
        if actor in self._idle or any(
            isinstance(call, _Call) and call.actor == actor for call in self._calls
        ):
            raise ValueError(f"{actor} is in this pool already")
        self._free(actor)

    def _start_over(self, fn: Callable[[Any, V], Any], values: Iterable[V]) -> None:
        """Give up the results that were not taken, and submit new work."""
        while self._calls:
            if isinstance(call := self._calls.popleft(), _Call):
                self._free(call.actor)
        for value in values:
            self.submit(fn, value)

    def _results(self, take: Callable[[], Any]) -> Iterator[Any]:
        while self.has_next():
            yield take()
        if self._queued:
            raise RuntimeError(f"the pool has no actor for {len(self._queued)} items: push one")

    def _due(self) -> list[_Call | _Unmade]:
        """Return the calls whose results have not been taken, oldest first. Raises if none is."""
        if self._calls:
            return list(self._calls)
        if self._queued and self._death:
            self._queued.popleft()
            raise copy.copy(self._death)
        raise StopIteration("the pool has no more results")

    def _take(self, due: list[_Call | _Unmade], timeout_s: float | None, give_up: bool) -> Any:
        """Return the result of the first of `due` to be ready, and free its actor."""
        calls = []
        for each in due:
            if isinstance(each, _Unmade):
                self._calls.remove(each)
                raise each.error
            calls.append(each)
        ready, _ = objects.wait([call.ref for call in calls], timeout=timeout_s)
        if not ready and not give_up:
            raise TimeoutError(f"no result was ready after {timeout_s} s")
        call = next((call for call in calls if call.ref in ready), calls[0])
        self._calls.remove(call)
        alive = True
        try:
            if not ready:
                raise TimeoutError(f"no result was ready after {timeout_s} s: gave up {call.ref}")
            return objects.get(call.result)
        except ActorDiedError as error:
            # The method may only have passed on the death of another actor.
            alive = isinstance(error, RayTaskError)
            if not alive:
                self._death = copy.copy(error)
            raise
        finally:
            if alive:
                self._free(call.actor)

    def _free(self, actor: ActorHandle[Any]) -> None:
        """Make an actor idle, and hand queued work to the idle actors."""
        self._idle.append(actor)
        while self._queued and self._idle:
            try:
                self.submit(*self._queued.popleft())
            except Exception as error:
                self._calls.append(_Unmade(error))


def __dir__() -> list[str]:
    return __all__
