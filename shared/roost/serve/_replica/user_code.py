"""Runs a deployment's own code on an event loop and threads apart from the replica's.

User code that blocks therefore delays neither the replica's answers to routers nor those to the
controller.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, NamedTuple, TypeVar, cast

from roost.serve._common import loops
from roost.serve.exceptions import RayServeException

T = TypeVar("T")

# Threads start only as requests need them, and max_ongoing_requests bounds those.
MAX_THREADS = 1000
_END = object()


class _CallResult(NamedTuple):
    """The value or the error of a call that ran in another thread.

    An error crosses as a value because futures change or lose some kinds: they drop a
    TimeoutError's traceback, refuse a StopIteration, and ignore an error that is falsy.
    """

    value: Any = None
    error: BaseException | None = None


class UserCode:
    """The user's instance or function, with the loop and the threads that run it."""

    def __init__(self, on_exit: Callable[[SystemExit], object]) -> None:
        """`on_exit` is called for a `sys.exit()` in a task or callback that the user started."""
        # The instance or the function.
        self.target: Any = None
        self._is_function = False
        self._loop = loops.start_loop("roost-serve-user", on_exit)
        self._threads = concurrent.futures.ThreadPoolExecutor(MAX_THREADS, "roost-serve-user")

    # The methods from here to `stream` are awaited on the replica's own loop.

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the user's loop. If cancelled, cancel it and wait for it to end."""
        outcome: concurrent.futures.Future[_CallResult] = concurrent.futures.Future()
        tasks: list[asyncio.Task[None]] = []

        async def guarded() -> None:
            try:
                outcome.set_result(_CallResult(await coroutine))
            except BaseException as error:
                outcome.set_result(_CallResult(error=error))

        def start() -> None:
            tasks.append(task := asyncio.Task(guarded(), loop=self._loop))
            task.add_done_callback(settle_if_skipped)

        def settle_if_skipped(task: asyncio.Task[None]) -> None:
            """Set the outcome of a task that was cancelled before its first step, and never ran."""
            if not outcome.done():
                coroutine.close()
                outcome.set_result(_CallResult(error=asyncio.CancelledError()))

        def cancel() -> None:
            tasks[0].cancel()

        self._loop.call_soon_threadsafe(start)
        return cast(
            T, await _wait_for_result(outcome, lambda: self._loop.call_soon_threadsafe(cancel))
        )

    async def result_of(self, name: str, args: Any, kwargs: Any) -> Any:
        """Call the method `name`, and return its result.

        A plain method goes straight to a thread, so a blocked user's loop does not delay it.
        """
        method = self._method(name)
        if _is_async(method):
            result = await self.run(self.call(method, *args, **kwargs))
        else:
            result = await self._in_thread(functools.partial(method, *args, **kwargs))
            result = await self.run(result) if inspect.iscoroutine(result) else result
        if isinstance(result, Generator | AsyncGenerator):
            raise TypeError(f"{name}() is a generator: call it with handle.options(stream=True)")
        return result

    async def check_health(self) -> None:
        if self._attribute("check_health") is not None:
            await self.result_of("check_health", (), {})

    async def destroy(self) -> None:
        """Call the user's `__del__`, if there is one."""
        if (finalise := self._attribute("__del__")) is not None:
            await self.run(_call_inline(finalise))

    async def stream(self, items: AsyncGenerator[T]) -> AsyncGenerator[T]:
        """Yield `items`, which run in one task on the user's loop.

        Each item is asked for only once the last has been sent.
        """
        replica_loop = asyncio.get_running_loop()
        ready: asyncio.Queue[Any] = asyncio.Queue(maxsize=2)
        taken = asyncio.Semaphore(0)

        async def pump() -> None:
            async with contextlib.aclosing(items):
                async for item in items:
                    replica_loop.call_soon_threadsafe(ready.put_nowait, item)
                    await taken.acquire()

        async def pump_on_user_loop() -> BaseException | None:
            try:
                await self.run(pump())
            except BaseException as error:
                return error
            finally:
                ready.put_nowait(_END)
            return None

        pumping = asyncio.create_task(pump_on_user_loop())
        try:
            while (item := await ready.get()) is not _END:
                yield item
                self._loop.call_soon_threadsafe(taken.release)
            if (error := await pumping) is not None:
                raise error
        finally:
            pumping.cancel()
            await _wait_until_done(pumping)

    # The public methods below run on the user's loop.

    async def construct(self, target: Any, args: Any, kwargs: Any) -> None:
        """Build the instance. This runs on the loop itself, since constructors start tasks."""
        self._is_function = not inspect.isclass(target)
        if self._is_function:
            self.target = target
        elif inspect.iscoroutinefunction(target.__init__):
            self.target = target.__new__(target)
            await self.target.__init__(*args, **kwargs)
        else:
            self.target = target(*args, **kwargs)

    async def reconfigure(self, user_config: Any) -> None:
        if (reconfigure := self._attribute("reconfigure")) is None:
            raise RayServeException("a deployment with a user_config needs a reconfigure method")
        await _call_inline(reconfigure, user_config)

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function of the user's: an async one on this loop, and a plain one in a thread."""
        if _is_async(function):
            return await _await_if_coroutine(function(*args, **kwargs))
        return await _await_if_coroutine(
            await self._in_thread(functools.partial(function, *args, **kwargs))
        )

    async def items_of(self, name: str, args: Any, kwargs: Any) -> AsyncGenerator[Any]:
        """Call the generator method `name`, and yield its items. A plain one runs in threads."""
        result = await self.call(self._method(name), *args, **kwargs)
        if isinstance(result, AsyncGenerator):
            async with contextlib.aclosing(result):
                async for item in result:
                    yield item
        elif isinstance(result, Generator):
            with contextlib.closing(result):
                while (item := await self._in_thread(lambda: next(result, _END))) is not _END:
                    yield item
        else:
            raise TypeError(f"{name}() is not a generator: call it without stream=True")

    def _method(self, name: str) -> Any:
        """Return the method that a request names, or raise an error that lists the others."""
        if self._is_function and name == "__call__":
            return self.target
        if not callable(method := self._attribute(name)):
            methods = [
                each for each, _ in inspect.getmembers(type(self.target), inspect.isfunction)
            ]
            public = [each for each in methods if each == "__call__" or each[0] != "_"]
            raise RayServeException(
                f"the method {name!r} does not exist; the deployment has {public or 'no others'}"
            )
        return method

    def _attribute(self, name: str) -> Any:
        """Return the instance's attribute, or None if it has none or the target is a function."""
        return None if self._is_function else getattr(self.target, name, None)

    async def _in_thread(self, function: Callable[[], T]) -> T:
        """Run `function` in a thread. If cancelled, wait for it: threads cannot be interrupted."""

        def guarded() -> _CallResult:
            try:
                return _CallResult(function())
            except BaseException as error:
                return _CallResult(error=error)

        running = self._threads.submit(contextvars.copy_context().run, guarded)
        return cast(T, await _wait_for_result(running, lambda: None))


async def _wait_for_result(
    future: concurrent.futures.Future[_CallResult], cancel: Callable[[], object]
) -> Any:
    """Return or raise a call's result. If cancelled, call `cancel` and wait for the call to end."""
    waiting = asyncio.wrap_future(future)
    try:
        await asyncio.wait([waiting])
    except asyncio.CancelledError:
        cancel()
        await _wait_until_done(waiting)
        raise
    value, error = waiting.result()
    if error is not None:
        raise error
    return value


async def _wait_until_done(cancelled: asyncio.Future[Any]) -> None:
    """Wait for cancelled work to end, even if the caller cancels again.

    A request that gave up its slot sooner could have its config changed while it still runs.
    """
    while not cancelled.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([cancelled])


def _is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


async def _call_inline(function: Callable[..., Any], *args: Any) -> Any:
    """Call a plain or an async function on the current loop, with no thread."""
    return await _await_if_coroutine(function(*args))


async def _await_if_coroutine(result: Any) -> Any:
    return await result if inspect.iscoroutine(result) else result
