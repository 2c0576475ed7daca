"""A first-in, first-out queue that tasks and actors share."""

import asyncio
import queue
from collections.abc import Iterable
from typing import Any

from roost.sdk.api import actors, objects
from roost.sdk.api.actor_handles import ActorHandle
from roost.sdk.client.refs import ObjectRef

__all__ = ["Empty", "Full", "Queue"]


class Empty(queue.Empty):
    """The queue had too few items."""


class Full(queue.Full):
    """The queue had too little room."""


class Queue:
    """Like the standard library's, and it can be passed to a task or an actor.

    An actor with `actor_options` holds the items. A `maxsize` of 0 or less is no limit.
    """

    def __init__(self, maxsize: int = 0, actor_options: dict[str, Any] | None = None) -> None:
        if not isinstance(maxsize, int):
            raise TypeError(f"maxsize must be an int, not {maxsize!r}")
        self.maxsize = maxsize
        self.actor: ActorHandle[Any] | None = _HOLDER.options(**actor_options or {}).remote(maxsize)

    def qsize(self) -> int:
        return int(objects.get(self._call("qsize")))

    size = __len__ = qsize

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return bool(objects.get(self._call("full")))

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Raises Full if there is no room: at once without `block`, or after `timeout` seconds."""
        objects.get(self._call("put", item, _patience_s(block, timeout)))

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        await _cancellable(self._call("put", item, _patience_s(block, timeout)))

    def put_nowait(self, item: Any) -> None:
        self.put(item, block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """Adds all of them, or else none and raises Full."""
        objects.get(self._call("put_batch", list(items)))

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Raises Empty if there is no item: at once without `block`, or after `timeout` seconds."""
        return objects.get(self._call("get", _patience_s(block, timeout)))

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        return await _cancellable(self._call("get", _patience_s(block, timeout)))

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        """Takes that many, or else none and raises Empty."""
        if not isinstance(num_items, int):
            raise TypeError(f"num_items must be an int, not {num_items!r}")
        if num_items < 0:
            raise ValueError(f"num_items is {num_items}; it must be from 0 up")
        return list(objects.get(self._call("get_batch", num_items)))

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """End the actor, and lose its items. Without `force`, earlier calls get time to arrive."""
        if self.actor is None:
            return
        if not force:
            objects.wait([self._call("__ray_terminate__")], timeout=grace_period_s)
        actors.kill(self.actor)
        self.actor = None

    def _call(self, method: str, *args: Any) -> ObjectRef[Any]:
        if self.actor is None:
            raise RuntimeError("this queue has been shut down")
        ref: ObjectRef[Any] = getattr(self.actor, method).remote(*args)
        return ref


async def _cancellable(call: ObjectRef[Any]) -> Any:
    """Await a call, and cancel it with its waiter. An abandoned `get` would swallow an item."""
    try:
        return await call
    except asyncio.CancelledError:
        objects.cancel(call)
        raise


def _patience_s(block: bool, timeout_s: float | None) -> float | None:
    if block and timeout_s is not None and timeout_s < 0:
        raise ValueError(f"timeout is {timeout_s}; it must be None, or seconds from 0 up")
    return timeout_s if block else 0


class _QueueActor:
    def __init__(self, maxsize: int) -> None:
        self._items: asyncio.Queue[Any] = asyncio.Queue(maxsize)

    def qsize(self) -> int:
        return self._items.qsize()

    def full(self) -> bool:
        return self._items.full()

    async def put(self, item: Any, timeout_s: float | None) -> None:
        # Unlike `wait_for`, this lets a call that need not wait succeed with a timeout of 0.
        try:
            async with asyncio.timeout(timeout_s):
                await self._items.put(item)
        except TimeoutError:
            raise Full(f"the queue holds {self._items.maxsize} items, its limit") from None

    async def get(self, timeout_s: float | None) -> Any:
        try:
            async with asyncio.timeout(timeout_s):
                return await self._items.get()
        except TimeoutError:
            raise Empty("the queue holds no item") from None

    def put_batch(self, items: list[Any]) -> None:
        room = self._items.maxsize - self.qsize()
        if self._items.maxsize > 0 and len(items) > room:
            raise Full(f"the queue has room for {room} items, not {len(items)}")
        for item in items:
            self._items.put_nowait(item)

    def get_batch(self, count: int) -> list[Any]:
        if count > self.qsize():
            raise Empty(f"the queue holds {self.qsize()} items, not {count}")
        return [self._items.get_nowait() for _ in range(count)]


# Calls that wait must never take all the places, or the call that they wait for could not begin.
_HOLDER = actors.ActorClass(_QueueActor, {"max_concurrency": 10**7})


def __dir__() -> list[str]:
    return __all__
