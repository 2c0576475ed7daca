"""Internal. Runs a deployment's own code on a loop and threads that the replica does not need.

So code that blocks delays neither the replica's answers to routers nor those to the controller.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, NamedTuple, TypeVar, cast

from roost.serve import _loops
from roost.serve.exceptions import RayServeException

T = TypeVar("T")

# Threads start only as requests need them, and max_ongoing_requests bounds those.
MAX_THREADS = 1000
_END = object()


class _Outcome(NamedTuple):
    """An error crosses threads as a value, since futures change or lose some kinds of error.

    They drop a TimeoutError's traceback, refuse a StopIteration, and ignore an error that is false.
    """

    value: Any = None
    error: BaseException | None = None


class UserCode:
    def __init__(self, on_exit: Callable[[SystemExit], object]) -> None:
        """`on_exit` hears of a `sys.exit()` in a task or a callback that the user has started."""
        # The instance or the function.
        self.target: Any = None
        self._is_function = False
        self._loop = _loops.start_loop("roost-serve-user", on_exit)
        self._threads = concurrent.futures.ThreadPoolExecutor(MAX_THREADS, "roost-serve-user")

    # These are for the replica's own loop.

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Cancelling this cancels the coroutine, and returns only once that has ended."""
        outcome: concurrent.futures.Future[_Outcome] = concurrent.futures.Future()
        tasks: list[asyncio.Task[None]] = []

        async def guarded() -> None:
            try:
                outcome.set_result(_Outcome(await coroutine))
            except BaseException as error:
                outcome.set_result(_Outcome(error=error))

        def start() -> None:
            tasks.append(task := asyncio.Task(guarded(), loop=self._loop))
            task.add_done_callback(settle_if_skipped)

        def settle_if_skipped(task: asyncio.Task[None]) -> None:
            """A task that is cancelled before its first step runs none of its code."""
            if not outcome.done():
                coroutine.close()
                outcome.set_result(_Outcome(error=asyncio.CancelledError()))

        def cancel() -> None:
            tasks[0].cancel()

        self._loop.call_soon_threadsafe(start)
        return cast(T, await _result(outcome, lambda: self._loop.call_soon_threadsafe(cancel)))

    async def result_of(self, name: str, args: Any, kwargs: Any) -> Any:
        """A plain method goes straight to a thread, so a blocked user's loop does not delay it."""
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
        if self._hook("check_health") is not None:
            await self.result_of("check_health", (), {})

    async def destroy(self) -> None:
        if (finalise := self._hook("__del__")) is not None:
            await self.run(_called(finalise))

    async def stream(self, items: AsyncGenerator[T]) -> AsyncGenerator[T]:
        """Drives `items` in one task, and asks for each item once the last has been sent."""
        here = asyncio.get_running_loop()
        ready: asyncio.Queue[Any] = asyncio.Queue(maxsize=2)
        taken = asyncio.Semaphore(0)

        async def pump() -> None:
            async with contextlib.aclosing(items):
                async for item in items:
                    here.call_soon_threadsafe(ready.put_nowait, item)
                    await taken.acquire()

        async def pump_there() -> BaseException | None:
            try:
                await self.run(pump())
            except BaseException as error:
                return error
            finally:
                ready.put_nowait(_END)
            return None

        pumping = asyncio.create_task(pump_there())
        try:
            while (item := await ready.get()) is not _END:
                yield item
                self._loop.call_soon_threadsafe(taken.release)
            if (error := await pumping) is not None:
                raise error
        finally:
            pumping.cancel()
            await _wait_out(pumping)

    # The rest run on the user's loop.

    async def construct(self, target: Any, args: Any, kwargs: Any) -> None:
        """On the loop itself, since constructors start tasks."""
        self._is_function = not inspect.isclass(target)
        if self._is_function:
            self.target = target
        elif inspect.iscoroutinefunction(target.__init__):
            self.target = target.__new__(target)
            await self.target.__init__(*args, **kwargs)
        else:
            self.target = target(*args, **kwargs)

    async def reconfigure(self, user_config: Any) -> None:
        if (reconfigure := self._hook("reconfigure")) is None:
            raise RayServeException("a deployment with a user_config needs a reconfigure method")
        await _called(reconfigure, user_config)

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A plain function gets a thread."""
        if _is_async(function):
            return await _settled(function(*args, **kwargs))
        return await _settled(await self._in_thread(functools.partial(function, *args, **kwargs)))

    async def items_of(self, name: str, args: Any, kwargs: Any) -> AsyncGenerator[Any]:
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
        if self._is_function and name == "__call__":
            return self.target
        if not callable(method := self._hook(name)):
            methods = [
                each for each, _ in inspect.getmembers(type(self.target), inspect.isfunction)
            ]
            public = [each for each in methods if each == "__call__" or each[0] != "_"]
            raise RayServeException(
                f"the method {name!r} does not exist; the deployment has {public or 'no others'}"
            )
        return method

    def _hook(self, name: str) -> Any:
        return None if self._is_function else getattr(self.target, name, None)

    async def _in_thread(self, function: Callable[[], T]) -> T:
        """A thread cannot be interrupted, so a cancelled call keeps its place until it ends."""

        def guarded() -> _Outcome:
            try:
                return _Outcome(function())
            except BaseException as error:
                return _Outcome(error=error)

        running = self._threads.submit(contextvars.copy_context().run, guarded)
        return cast(T, await _result(running, lambda: None))


async def _result(future: concurrent.futures.Future[_Outcome], cancel: Callable[[], object]) -> Any:
    """When this is cancelled it calls `cancel`, and still waits for the work to end."""
    waiting = asyncio.wrap_future(future)
    try:
        await asyncio.wait([waiting])
    except asyncio.CancelledError:
        cancel()
        await _wait_out(waiting)
        raise
    value, error = waiting.result()
    if error is not None:
        raise error
    return value


async def _wait_out(cancelled: asyncio.Future[Any]) -> None:
    """Waits for cancelled work to end, even if the caller cancels again.

    A request that gave up its place sooner could have its config changed while it still runs.
    """
    while not cancelled.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([cancelled])


def _is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


async def _called(function: Callable[..., Any], *args: Any) -> Any:
    return await _settled(function(*args))


async def _settled(result: Any) -> Any:
    return await result if inspect.iscoroutine(result) else result
