"""`serve.batch`, which makes one call of a function out of the calls that many requests make.

This has the decorator and its options. `batch_queue` gathers and runs the batches.
"""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Iterator
from numbers import Real
from typing import Any

from roost._pickled import pickled_as, public
from roost.sdk.api.options import whole_number
from roost.sdk.client.printing import say
from roost.serve import context
from roost.serve._replica.batch_queue import END, BatchedCall, BatchQueue
from roost.serve._replica.decorated import bind_call


@public("roost.serve")
def batch(
    function: Callable[..., Any] | None = None,
    /,
    max_batch_size: int = 10,
    batch_wait_timeout_s: float = 0.01,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], float] | None = None,
) -> Any:
    """Let callers pass one item to an async function or method that takes a list of them.

    The function gets a list for each argument, and returns a list with each caller's result. A
    generator yields such lists, with `StopIteration` in the place of a caller that has had all.

    A batch runs when it has `max_batch_size` items, or its first has waited `batch_wait_timeout_s`.
    `batch_size_fn` measures a list of first arguments in place of `len`. The decorated function has
    `set_max_batch_size` and `set_batch_wait_timeout_s`.
    """
    options = (
        _checked_count("max_batch_size", max_batch_size),
        _checked_timeout(batch_wait_timeout_s),
        _checked_count("max_concurrent_batches", max_concurrent_batches),
    )
    if batch_size_fn is not None and not callable(batch_size_fn):
        raise TypeError(f"batch_size_fn must be a function, not {batch_size_fn!r}")

    def decorate(function: Callable[..., Any]) -> Any:
        if not (inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)):
            raise TypeError(f"@serve.batch goes on an `async def`, and not on {function!r}")
        return _wrapper_of(Batcher(function, *options, batch_size_fn))

    return decorate if function is None else decorate(function)


def _wrapper_of(batcher: "Batcher") -> Any:
    """Return the function that callers get in the place of the batcher's.

    It is pickled by value with a script's class, so all that it uses of Roost is the batcher.
    """

    async def call(*args: Any, **kwargs: Any) -> Any:
        return await batcher.result_of(args, kwargs)

    def stream(*args: Any, **kwargs: Any) -> AsyncGenerator[Any]:
        return batcher.items_of(args, kwargs)

    wrapper: Any = stream if inspect.isasyncgenfunction(batcher.function) else call
    functools.update_wrapper(wrapper, batcher.function)
    wrapper.set_max_batch_size = batcher.set_max_batch_size
    wrapper.set_batch_wait_timeout_s = batcher.set_batch_wait_timeout_s
    wrapper._get_max_batch_size = functools.partial(getattr, batcher, "max_batch_size")
    wrapper._get_batch_wait_timeout_s = functools.partial(getattr, batcher, "batch_wait_timeout_s")
    return wrapper


@pickled_as("ServeBatcher")
class Batcher:
    """A batched function with its options, and a queue for each instance that has calls.

    Stored wrappers call this class's public methods, so their names and parameters must stay.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        max_batch_size: int,
        batch_wait_timeout_s: float,
        max_concurrent_batches: int,
        batch_size_fn: Callable[[list[Any]], float] | None,
    ) -> None:
        self.function = function
        self.max_batch_size = max_batch_size
        self.batch_wait_timeout_s = batch_wait_timeout_s
        self.max_concurrent_batches = max_concurrent_batches
        self.batch_size_fn = batch_size_fn
        self._queues: dict[object, BatchQueue] = {}
        self._size_checked = False

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "_signature"} | {"_queues": {}}

    def set_max_batch_size(self, new_max_batch_size: int) -> None:
        self.max_batch_size = _checked_count("max_batch_size", new_max_batch_size)
        self._size_checked = False

    def set_batch_wait_timeout_s(self, new_batch_wait_timeout_s: float) -> None:
        self.batch_wait_timeout_s = _checked_timeout(new_batch_wait_timeout_s)

    async def result_of(self, args: Any, kwargs: Any) -> Any:
        with self._queued(args, kwargs) as call:
            return await call.next_item()

    def items_of(self, args: Any, kwargs: Any) -> AsyncGenerator[Any]:
        """Return a call's items. On an event loop it is queued now, and else at its first read.

        So streams that are opened together share a batch, even if they are read one by one.
        """
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return self._items(args, kwargs, pause_when_queued=False)
        items = self._items(args, kwargs, pause_when_queued=True)
        # This runs it to the pause. From there, closing or dropping it withdraws the call.
        with contextlib.suppress(StopIteration):
            next(items.asend(None).__await__())
        return items

    async def _items(self, args: Any, kwargs: Any, pause_when_queued: bool) -> AsyncGenerator[Any]:
        with self._queued(args, kwargs) as call:
            if pause_when_queued:
                yield None
            while (item := await call.next_item()) is not END:
                yield item

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @contextlib.contextmanager
    def _queued(self, args: Any, kwargs: Any) -> Iterator[BatchedCall]:
        """Add a call to its instance's queue, and withdraw it when its caller leaves."""
        bound = bind_call(self.function, self._signature, args, kwargs)
        if not self._size_checked:
            self._warn_if_never_full()
        # Plain methods may each run a loop of their own, and a queue belongs to one loop.
        key = asyncio.get_running_loop(), bound.receiver_id
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = BatchQueue(self, lambda: self._queues.pop(key, None))
        queue.add(call := BatchedCall(bound))
        try:
            yield call
        finally:
            queue.withdraw(call)

    def _warn_if_never_full(self) -> None:
        self._size_checked = True
        needed = self.max_batch_size * self.max_concurrent_batches
        replica = context._current
        if replica and not self.batch_size_fn and replica._max_ongoing_requests < needed:
            say(
                f"{self.function.__name__}() can batch {needed:,} calls at a time, but "
                f"{replica.deployment} has max_ongoing_requests={replica._max_ongoing_requests}. "
                f"Set that to {needed:,} or more, so that the batches can fill."
            )


def _checked_count(name: str, value: Any) -> int:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    whole_number(1)(name, value)
    return int(value)


def _checked_timeout(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"batch_wait_timeout_s must be a number, not {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"batch_wait_timeout_s is {value}; it must not be below 0")
    return float(value)
