"""Runs a generator task in a worker, and stores each item before it asks for the next."""

import contextlib
import threading
import time
from collections.abc import AsyncGenerator, Generator
from typing import Any, cast

from roost import protocol as p
from roost.core.model.escapes import escaped
from roost.sdk.api.generators import DynamicObjectRefGenerator, StreamingGeneratorStats
from roost.sdk.client import values
from roost.sdk.client.refs import ObjectRef, UncountedRef
from roost.sdk.client.runtime import RunningTask
from roost.sdk.client.session import CountedRef, Session
from roost.sdk.worker.output import print_error

_ENDED = object()


class GeneratorRunner:
    """One run of a generator. It takes the place of the call's result until that is sent.

    With "streaming", each item is sent as it comes. So it is with "dynamic", where the
    task's result lists them. With a number, the items are the task's results.
    """

    def __init__(self, session: Session, running: RunningTask, yields: p.Yields) -> None:
        self._session = session
        self._running = running
        self._task = running.task
        self._returns = yields.returns
        self._count = 0
        # How many items a stream may yield in all before it has to wait for its reader.
        self._allowed = p.first_allowance(yields)
        # The task's first results, and the references in them, which must outlive their message.
        self.results: list[p.Value] = []
        self._alive: list[CountedRef] = []
        self._message_bytes = 0

    def run(self, generator: Any) -> None:
        """Run a generator to its end on this thread. An async one gets a loop of its own."""
        if isinstance(generator, AsyncGenerator):
            import asyncio

            asyncio.run(self._run_on_own_loop(generator))
            return
        with contextlib.closing(self._checked(generator)):
            stats = None
            while (item := _resume(generator, stats)) is not _ENDED:
                stats = self._add(item)
                del item
                if question := self._backpressure_question():
                    self._allowed = self._session.ask(question, timeout_s=None).max_items
                if self._must_stop():
                    return
        self._check_count()

    async def run_async(self, generator: Any) -> None:
        """Run a generator of either kind to its end, on the running event loop."""
        is_async = isinstance(generator, AsyncGenerator)
        items = generator if is_async else _as_async(self._checked(generator))
        async with contextlib.aclosing(items):
            stats = None
            while (item := await _resume_async(items, stats)) is not _ENDED:
                stats = self._add(item)
                del item
                if question := self._backpressure_question():
                    self._allowed = await _await_allowance(self._session, question)
                if self._must_stop():
                    return
        self._check_count()

    def end(self, error: BaseException | None) -> None:
        """Add the task's own result. Any results that it then still lacks fail with `error`."""
        if self._returns is p.Returns.DYNAMIC:
            if error is not None:
                # The error follows the result in its message, and the owner makes it the last item.
                self._count += 1
            # The owner has the items, and adds the result's references to them itself.
            items = [UncountedRef(p.item_id(self._task.id, n)) for n in range(self._count)]
            self._store(DynamicObjectRefGenerator(cast("list[ObjectRef[Any]]", items)))
        elif self._returns is p.Returns.STREAMING and error is None:
            self._store(None)

    async def _run_on_own_loop(self, generator: AsyncGenerator[Any]) -> None:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        try:
            await self.run_async(generator)
        finally:
            # `asyncio.run` waits for the default executor, where the generator may have left work.
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())

    def _checked(self, result: object) -> Generator[Any]:
        if not isinstance(result, Generator):
            raise TypeError(
                f"{escaped(self._task.name)}() is a generator, but its decorator returned "
                f"a {type(result).__name__}"
            )
        return result

    def _add(self, item: object) -> StreamingGeneratorStats | None:
        """Store or send one item, as `num_returns` requires. Return the value of its `yield`."""
        session, task, index = self._session, self._task, self._count
        began_s = time.perf_counter()
        if self._returns is p.Returns.COUNTED:
            if index < task.num_returns:
                self._store(item)
            elif task.num_returns:
                print_error(
                    f"{escaped(task.name)}() yielded more than num_returns={task.num_returns} "
                    "values, and was stopped"
                )
        else:
            pickled = values.dump(item, f"item {index} of {task.name}()")
            value = values.store(session, pickled, p.owner_of(task.id))
            session.send(p.Yielded(task.id, index, value))
        self._count += 1
        if self._returns is not p.Returns.STREAMING:
            return None
        return StreamingGeneratorStats(time.perf_counter() - began_s)

    def _store(self, result: object) -> None:
        """Store a value as the next of the task's results."""
        pickled = values.dump(result, f"the result of {self._task.name}()")
        value = values.store(self._session, pickled, p.owner_of(self._task.id), self._message_bytes)
        self.results.append(value)
        self._message_bytes += len(value.data)
        self._alive += pickled.refs

    def _backpressure_question(self) -> p.AwaitStreamCapacity | None:
        """Return what to ask the owner before the next item, or None if that may go ahead."""
        paused = self._returns is p.Returns.STREAMING and self._count >= self._allowed
        if not paused:
            return None
        blocks_worker = threading.current_thread() is threading.main_thread()
        return p.AwaitStreamCapacity(self._task.id, self._count, self._task.name, blocks_worker)

    def _must_stop(self) -> bool:
        """True if the task was cancelled, or has yielded more than its `num_returns`."""
        surplus = self._returns is p.Returns.COUNTED and 0 < self._task.num_returns < self._count
        return surplus or self._running.cancelled

    def _check_count(self) -> None:
        task = self._task
        if self._returns is p.Returns.COUNTED and self._count < task.num_returns:
            raise ValueError(
                f"{escaped(task.name)}() has num_returns={task.num_returns}, "
                f"but yielded {self._count} values"
            )


def _resume(generator: Generator[Any, Any], stats: StreamingGeneratorStats | None) -> Any:
    """Return a generator's next item, or _ENDED. Its last `yield` evaluates to `stats`.

    Under `yield from`, Python passes that on to the inner iterator's `send`. A list's or a range's
    has none, and that of a channel means something else, so only a generator is sent anything.
    """
    inner: Any = generator
    while inner is not None and hasattr(inner, "gi_yieldfrom"):
        inner = inner.gi_yieldfrom
    try:
        return generator.send(stats if inner is None else None)
    except StopIteration:
        return _ENDED


async def _resume_async(
    generator: AsyncGenerator[Any, Any], stats: StreamingGeneratorStats | None
) -> Any:
    try:
        return await generator.asend(stats)
    except StopAsyncIteration:
        return _ENDED


async def _as_async(generator: Generator[Any, Any]) -> AsyncGenerator[Any, Any]:
    with contextlib.closing(generator):
        stats = None
        while (item := _resume(generator, stats)) is not _ENDED:
            stats = yield item


async def _await_allowance(session: Session, question: p.AwaitStreamCapacity) -> int:
    """Wait until the next item may be yielded, and return how many may be in all."""
    import asyncio

    loop, answers = asyncio.get_running_loop(), asyncio.Queue[p.Answer | None](maxsize=2)

    def on_answer(answer: p.Answer | None) -> None:
        # The loop may have closed.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(answers.put_nowait, answer)

    with session.asking(question, on_answer):
        answer = await answers.get()
    session.check_open()
    return answer.max_items if isinstance(answer, p.StreamCapacity) else 0
