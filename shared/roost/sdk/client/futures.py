"""Makes futures of references, for `ObjectRef.future` and `await`.

Roost's own threads resolve them, so no executor of the user's is used.
"""

import contextlib
import functools
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from roost.exceptions import RayError, RayTaskError
from roost.sdk.client import runtime
from roost.sdk.client.fetching import get_all
from roost.sdk.client.session import CountedRef
from roost.sdk.client.waiters import WaitCondition, Waiter

_STUCK_AFTER_S = 0.1
_MAX_THREADS = 256


def as_future(ref: CountedRef) -> Future[Any]:
    """Return a future that gets the object's value, or its error."""
    future: Future[Any] = Future()
    session = runtime.process.session or ref._session

    def resolve() -> None:
        if future.set_running_or_notify_cancel():
            try:
                value = get_all([ref], None, lend_cpu=False)[0]
            except BaseException as error:
                future.set_exception(_awaitable(error))
            else:
                future.set_result(value)

    def forget(_: object) -> None:
        # The future may have been cancelled, as by each `asyncio.wait_for` that times out.
        session.unwatch(waiter)
        # The future keeps this callback, and a cycle back to it would keep the object alive.
        waiter.wake = lambda: None

    resolver = _resolver()
    waiter = Waiter(WaitCondition(1, fetch=True), lambda: resolver.put(resolve))
    session.watch([session.id_of(ref)], waiter)
    future.add_done_callback(forget)
    return future


def _awaitable(error: BaseException) -> BaseException:
    """Return an error that is safe to set on a future, in place of this one.

    `await` would take a StopIteration for the end of the wait, and return its value.
    """
    # `isinstance` would read an attribute of the error, which its class can make raise.
    kind = type(error)
    if issubclass(kind, StopIteration) and isinstance(error, RayTaskError):
        return RayTaskError(error.function_name, error.traceback_str, error.cause)
    if issubclass(kind, StopIteration) or not issubclass(kind, Exception):
        # Loading the value raised it, and it would end the wait or the waiter's event loop.
        wrapped = RuntimeError(f"loading the value raised {kind.__name__}")
        wrapped.__cause__ = error
        return wrapped
    # A RayError's traceback has only Roost's frames, and would form a cycle through the future.
    return BaseException.with_traceback(error, None) if issubclass(kind, RayError) else error


class _Resolver:
    """Runs callbacks in order on one thread, and adds a thread while one blocks the rest.

    The callbacks run users' code: unpickling, and a future's own callbacks. That code may itself
    wait for another future, so it can run neither on the session's reader nor on one thread alone.
    """

    def __init__(self) -> None:
        self._callbacks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._begun = 0
        self._has_callbacks = threading.Event()
        self._extra_threads = threading.Semaphore(_MAX_THREADS)
        _start_thread(self._serve)
        _start_thread(self._watch)

    def put(self, callback: Callable[[], None]) -> None:
        self._callbacks.put(callback)
        if not self._has_callbacks.is_set():
            self._has_callbacks.set()

    def _serve(self) -> None:
        while True:
            self._run(self._callbacks.get())

    def _serve_until_idle(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._run(self._callbacks.get_nowait())
        self._extra_threads.release()

    def _run(self, callback: Callable[[], None]) -> None:
        self._begun += 1
        # A future logs its callbacks' errors, and lets only the likes of SystemExit through.
        with contextlib.suppress(BaseException):
            callback()

    def _watch(self) -> None:
        """Start another thread whenever callbacks are queued and none has begun for a while."""
        while self._has_callbacks.wait():
            begun = self._begun
            time.sleep(_STUCK_AFTER_S)
            self._has_callbacks.clear()
            if not self._callbacks.empty():
                self._has_callbacks.set()
                if self._begun == begun and self._extra_threads.acquire(blocking=False):
                    _start_thread(self._serve_until_idle)


def _start_thread(target: Callable[[], None]) -> None:
    threading.Thread(target=target, name="roost-futures", daemon=True).start()


@functools.cache
def _resolver() -> _Resolver:
    return _Resolver()


# A forked child has none of its parent's threads.
os.register_at_fork(after_in_child=_resolver.cache_clear)
