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
from typing import Any, TypeVar, cast

from roost.serve import _loops
from roost.serve.exceptions import RayServeException

T = TypeVar("T")

# Threads start only as requests need them, and max_ongoing_requests bounds those.
_MAX_THREADS = 1000
_END = object()


class UserCode:
    def __init__(self) -> None:
        # The instance or the function.
        self.target: Any = None
        self._is_function = False
        self._loop = _loops.start_loop("roost-serve-user")
        self._threads = concurrent.futures.ThreadPoolExecutor(_MAX_THREADS, "roost-serve-user")

    # These two are for the replica's own loop.

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Cancelling this cancels the coroutine, and returns only once that has ended."""
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()
        tasks: list[asyncio.Task[None]] = []

        async def guarded() -> None:
            try:
                outcome.set_result(await coroutine)
            except BaseException as error:
                # Left alone, a SystemExit would stop the loop and not the process.
                outcome.set_exception(error)

        def cancel() -> None:
            # Behind the task's first step, without which it would never set the outcome.
            self._loop.call_soon(tasks[0].cancel)

        self._loop.call_soon_threadsafe(lambda: tasks.append(self._loop.create_task(guarded())))
        waiting = asyncio.wrap_future(outcome)
        try:
            await asyncio.wait([waiting])
        except asyncio.CancelledError:
            self._loop.call_soon_threadsafe(cancel)
            await asyncio.wait([waiting])
            waiting.exception()
            raise
        waiting.exception()
        return outcome.result()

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
            if error := await pumping:
                raise error
        finally:
            pumping.cancel()
            await asyncio.wait([pumping])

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
        await _settled(reconfigure(user_config))

    async def destroy(self) -> None:
        if finalise := self._hook("__del__"):
            await _settled(finalise())

    @property
    def checks_health(self) -> bool:
        return self._hook("check_health") is not None

    async def check_health(self) -> None:
        await self.call(self.target.check_health)

    async def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A plain function gets a thread."""
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            return await _settled(function(*args, **kwargs))
        return await _settled(await self._in_thread(functools.partial(function, *args, **kwargs)))

    async def result_of(self, name: str, args: Any, kwargs: Any) -> Any:
        result = await self.call(self._method(name), *args, **kwargs)
        if isinstance(result, Generator | AsyncGenerator):
            raise TypeError(f"{name}() is a generator: call it with handle.options(stream=True)")
        return result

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

        def guarded() -> tuple[Any, Exception | None]:
            # As a value: a future drops a TimeoutError's traceback, and refuses a StopIteration.
            try:
                return function(), None
            except Exception as error:
                return None, error

        running = self._loop.run_in_executor(self._threads, contextvars.copy_context().run, guarded)
        try:
            result, error = await asyncio.shield(running)
        except asyncio.CancelledError:
            await asyncio.wait([running])
            raise
        if error is not None:
            raise error
        return cast(T, result)


async def _settled(result: Any) -> Any:
    return await result if inspect.iscoroutine(result) else result
