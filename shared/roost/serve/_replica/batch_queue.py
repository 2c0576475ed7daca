"""Gathers the calls of a function under `serve.batch` into batches, and runs those.

A batch is gathered only once it could start, so the calls that came during one fill the next.
However a batch ends, each of its callers gets a result or an error.
"""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any, Protocol

from roost.serve._replica import request_context
from roost.serve._replica.decorated import BoundCall, SharedFailure
from roost.serve.exceptions import RayServeException

# The item that follows a generator's last.
END = object()
# A generator pauses when it is this many items ahead of its fastest caller. While calls wait for
# the next batch it goes on to the second limit, so that one slow reader does not keep them waiting.
# A slower caller does not hold the others back, and fails when it is past that limit.
_MAX_ITEMS_AHEAD = 1000
_MAX_ITEMS_BEHIND = 100_000


class BatchOptions(Protocol):
    """A batched function and its options, which may change between batches."""

    function: Callable[..., Any]
    max_batch_size: int
    batch_wait_timeout_s: float
    max_concurrent_batches: int
    batch_size_fn: Callable[[list[Any]], float] | None


class BatchedCall:
    """One caller's arguments, and the results that it has yet to read."""

    def __init__(self, bound: BoundCall) -> None:
        self.bound = bound
        self.model_id = request_context.model_id.get()
        self.queued_s = time.monotonic()
        self.unread: deque[Any] = deque()
        # Whether it has been given its last item, and whether its caller has left.
        self.complete = self.withdrawn = False
        # This is called when the caller has read an item or has left.
        self.on_progress: Callable[[], None] = lambda: None
        self._has_items = asyncio.Event()

    @property
    def wants_items(self) -> bool:
        return not (self.complete or self.withdrawn)

    def give(self, item: Any, last: bool = True) -> None:
        """Add a result, END or a SharedFailure, unless the call is over."""
        if self.wants_items:
            self.unread.append(item)
            self.complete = last
            self._has_items.set()

    async def next_item(self) -> Any:
        while not self.unread:
            self._has_items.clear()
            await self._has_items.wait()
        item = self.unread.popleft()
        self.on_progress()
        if isinstance(item, SharedFailure):
            item.raise_error()
        return item


class BatchQueue:
    """The waiting calls and running batches of one function, on one instance and event loop."""

    def __init__(self, options: BatchOptions, on_idle: Callable[[], object]) -> None:
        """`on_idle` is called once no call is left. The queue takes no more after that."""
        self._options = options
        # The keys are the calls, oldest first.
        self._waiting: dict[BatchedCall, None] = {}
        self._running = 0
        self._changed = asyncio.Event()
        # This wakes the generators that have paused.
        self._progress = asyncio.Event()
        self._on_idle = on_idle
        request_context.start_shared(self._dispatch())

    def add(self, call: BatchedCall) -> None:
        self._waiting[call] = None
        call.on_progress = self._progress.set
        self._progress.set()
        self._changed.set()

    def withdraw(self, call: BatchedCall) -> None:
        """Forget a call whose caller has left. A batch that has begun goes on for the others."""
        call.withdrawn = True
        call.on_progress()
        if call in self._waiting:
            del self._waiting[call]
            self._changed.set()

    async def wait_for_readers(self, calls: list[BatchedCall]) -> None:
        """Pause a batch's generator for as long as it is too far ahead of all its callers."""
        while _least_unread(calls) >= (_MAX_ITEMS_BEHIND if self._waiting else _MAX_ITEMS_AHEAD):
            self._progress.clear()
            await self._progress.wait()

    async def _dispatch(self) -> None:
        """Start batches for as long as any call waits or runs."""
        try:
            while self._waiting or self._running:
                if not self._waiting or self._running >= self._options.max_concurrent_batches:
                    await self._wait_for_change(None)
                elif calls := await self._gather():
                    self._start(calls)
        except BaseException as error:
            _fail(self._waiting, error)
            raise
        finally:
            self._on_idle()

    async def _gather(self) -> list[BatchedCall]:
        """Wait until the oldest calls fill a batch or have waited enough, and take them."""
        while True:
            calls, is_full = self._next_batch()
            if not calls:
                return []
            left_s = calls[0].queued_s + self._options.batch_wait_timeout_s - time.monotonic()
            if is_full or left_s <= 0:
                for call in calls:
                    del self._waiting[call]
                return calls
            await self._wait_for_change(left_s)

    def _next_batch(self) -> tuple[list[BatchedCall], bool]:
        """Return the oldest calls that fit in a batch, and whether that is full.

        A call that cannot be measured, or is too large even alone, fails and leaves the queue.
        """
        measure, limit = self._options.batch_size_fn, self._options.max_batch_size
        if measure is None:
            calls = [call for call, _ in zip(self._waiting, range(limit), strict=False)]
            return calls, len(calls) == limit
        # This runs for each new call, and most often all fit. An error is met again below.
        with contextlib.suppress(Exception):
            items = [_first_argument(each.bound) for each in self._waiting]
            if items and measure(items) < limit:
                return list(self._waiting), False
        calls = []
        for call in list(self._waiting):
            try:
                size = measure([_first_argument(each.bound) for each in (*calls, call)])
                if size > limit and not calls:
                    raise RuntimeError(
                        f"batch_size_fn gives this item a size of {size}, which is greater than "
                        f"max_batch_size ({limit})"
                    )
            except Exception as error:
                del self._waiting[call]
                _fail([call], error)
                continue
            if size >= limit:
                return (calls if size > limit else [*calls, call]), True
            calls.append(call)
        return calls, False

    async def _wait_for_change(self, timeout_s: float | None) -> None:
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._changed.wait()

    def _start(self, calls: list[BatchedCall]) -> None:
        """Run a batch in one part for each model. The parts run together, and count as one."""
        by_model: defaultdict[str, list[BatchedCall]] = defaultdict(list)
        for call in calls:
            by_model[call.model_id].append(call)
        parts = [
            request_context.start_shared(_run(self, self._options.function, part), model_id)
            for model_id, part in by_model.items()
        ]

        def on_end(_: object) -> None:
            # Only a part that was cancelled from outside, before it began, leaves calls open.
            if unanswered := [call for call in calls if call.wants_items]:
                _fail(unanswered, asyncio.CancelledError())
            self._running -= 1
            self._changed.set()

        self._running += 1
        asyncio.gather(*parts, return_exceptions=True).add_done_callback(on_end)


async def _run(queue: BatchQueue, function: Callable[..., Any], batch: list[BatchedCall]) -> None:
    """Call the function for a batch, and answer its callers.

    Callers that leave out different optional arguments cannot share lists, so they take turns.
    """
    by_arguments: defaultdict[object, list[BatchedCall]] = defaultdict(list)
    for call in batch:
        by_arguments[len(call.bound.args), frozenset(call.bound.kwargs)].append(call)
    for alike in by_arguments.values():
        if not (calls := [call for call in alike if call.wants_items]):
            continue
        first = calls[0].bound
        args = map(list, zip(*(call.bound.args for call in calls), strict=True))
        kwargs = {name: [call.bound.kwargs[name] for call in calls] for name in first.kwargs}
        try:
            running = function(*first.receiver, *args, **kwargs)
            if isinstance(running, AsyncGenerator):
                await _stream(queue, function, running, calls)
            else:
                for call, result in _paired(function, calls, await running):
                    call.give(result)
        except BaseException as error:
            _fail(calls, error)
            if (task := asyncio.current_task()) and task.cancelling():
                raise


async def _stream(
    queue: BatchQueue,
    function: Callable[..., Any],
    steps: AsyncGenerator[Any],
    calls: list[BatchedCall],
) -> None:
    """Give each caller its items. The generator is closed early if its last readers have left."""
    async with contextlib.aclosing(steps):
        async for results in steps:
            for call, item in _paired(function, calls, results):
                if item is StopIteration or item is StopAsyncIteration:
                    call.give(END)
                elif len(call.unread) >= _MAX_ITEMS_BEHIND:
                    text = f"this caller fell {_MAX_ITEMS_BEHIND:,} items behind its batch"
                    _fail([call], RayServeException(text))
                else:
                    call.give(item, last=False)
            # The callers get a turn, even if the generator never awaits.
            await asyncio.sleep(0)
            await queue.wait_for_readers(calls)
            if not any(c.wants_items for c in calls) and not all(c.complete for c in calls):
                return
    for call in calls:
        call.give(END)


def _least_unread(calls: list[BatchedCall]) -> int:
    return min((len(call.unread) for call in calls if call.wants_items), default=0)


def _paired(
    function: Callable[..., Any], calls: list[BatchedCall], results: Any
) -> Iterable[tuple[BatchedCall, Any]]:
    """Pair each call with its result, or raise if there is not one result for each."""
    if not hasattr(results, "__len__"):
        found = f"a {type(results).__name__}"
    elif len(results := list(results)) != len(calls):
        found = f"{len(results):,}"
    else:
        return zip(calls, results, strict=True)
    raise RayServeException(
        f"{function.__name__}() must give a list with one result for each call in its batch, "
        f"which has {len(calls):,}, but it gave {found}"
    )


def _first_argument(bound: BoundCall) -> Any:
    return bound.args[0] if bound.args else next(iter(bound.kwargs.values()), None)


def _fail(calls: Iterable[BatchedCall], error: BaseException) -> None:
    failure = SharedFailure(error)
    for call in calls:
        call.give(failure)
