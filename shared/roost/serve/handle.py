"""Handles, through which Python code calls a deployment, and the responses that calls return.

A process routes all its handles' requests on one event loop in a background thread, with one router
for each deployment. So any thread or event loop may call and wait.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from typing import Any, Generic, NoReturn, Self, TypeVar

import roost
from roost import ObjectRef, ObjectRefGenerator
from roost.exceptions import RayError, RaySystemError, RayTaskError, TaskCancelledError
from roost.sdk.api.options import check_unknown
from roost.serve._common import loops
from roost.serve._common.messages import DeploymentId, RequestKind, RequestMetadata
from roost.serve._routing.router import Router
from roost.serve.exceptions import RayServeException, RequestCancelledError

__all__ = ["DeploymentHandle", "DeploymentResponse", "DeploymentResponseGenerator"]

T = TypeVar("T")
_Send = Callable[[], Awaitable[ObjectRefGenerator[Any]]]

_OPTIONS = ("method_name", "multiplexed_model_id", "stream")
_UNSUPPORTED = frozenset({"session_id", "use_new_handle_api"})
_router_loop_lock = threading.Lock()


class DeploymentHandle(Generic[T]):
    """Sends requests to the replicas of one deployment.

    `handle.remote(...)` calls the deployment's `__call__`, and `handle.name.remote(...)` calls its
    method `name`. A handle can be pickled, and keeps working when the deployment is updated. Get
    one from `serve.run`, `serve.get_app_handle` or `serve.get_deployment_handle`, or by passing a
    bound deployment to another's `bind`.
    """

    def __init__(
        self,
        deployment_name: str,
        app_name: str,
        _method: str = "__call__",
        _stream: bool = False,
        _model_id: str = "",
    ) -> None:
        """Internal: use `serve.run`, `get_app_handle` or `get_deployment_handle`."""
        self.deployment_name = deployment_name
        self.app_name = app_name
        self._method = _method
        self._stream = _stream
        self._model_id = _model_id

    def options(
        self,
        *,
        method_name: str | None = None,
        multiplexed_model_id: str | None = None,
        stream: bool | None = None,
        **others: Any,
    ) -> Self:
        """Return a handle to the same deployment, with other options.

        `method_name` is the method that `remote` calls. Set `stream=True` to call a generator, and
        `remote` returns a `DeploymentResponseGenerator`. `multiplexed_model_id` is what
        `serve.get_multiplexed_model_id()` gives there, and steers requests to replicas with it.
        """
        for name, value in others.items():
            check_unknown(name, value, _OPTIONS, _UNSUPPORTED, TypeError)
        if not isinstance(method_name, str | None):
            raise TypeError(f"method_name must be a str, not {method_name!r}")
        if not isinstance(multiplexed_model_id, str | None):
            raise TypeError(f"multiplexed_model_id must be a str, not {multiplexed_model_id!r}")
        return type(self)(
            self.deployment_name,
            self.app_name,
            method_name or self._method,
            self._stream if stream is None else bool(stream),
            self._model_id if multiplexed_model_id is None else multiplexed_model_id,
        )

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Send a request, and return its `DeploymentResponse` without waiting.

        A handle with `stream=True` returns a `DeploymentResponseGenerator`. An argument that is
        another call's `DeploymentResponse` arrives as that call's result.
        """
        if any(isinstance(a, DeploymentResponseGenerator) for a in (*args, *kwargs.values())):
            raise RayServeException("a DeploymentResponseGenerator cannot be an argument")
        router = _router_of(DeploymentId(self.app_name, self.deployment_name))
        request = RequestMetadata(
            RequestKind.STREAM if self._stream else RequestKind.UNARY, self._method, self._model_id
        )
        kind = DeploymentResponseGenerator if self._stream else DeploymentResponse
        return kind(functools.partial(_send, router, request, args, kwargs), router)

    def broadcast(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise NotImplementedError: Roost does not support this part of Ray Serve."""
        raise NotImplementedError("Roost does not support DeploymentHandle.broadcast")

    def __getattr__(self, name: str) -> Self:
        """Return a handle that calls the deployment's method `name`."""
        # Pickle, copy and notebooks probe for names of these forms.
        probed = name.startswith(("__", "_repr_", "_ipython_")) and name != "__call__"
        if probed or "_stream" not in vars(self):
            raise AttributeError(name)
        return self.options(method_name=name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeploymentHandle) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __reduce__(self) -> tuple[Any, ...]:
        return DeploymentHandle, self._fields()

    def _fields(self) -> tuple[str, str, str, bool, str]:
        return self.deployment_name, self.app_name, self._method, self._stream, self._model_id

    def __repr__(self) -> str:
        return f"DeploymentHandle(deployment={self.deployment_name!r}, app={self.app_name!r})"


class _Response:
    """What both kinds of response share: routing a request, waiting, and cancelling.

    The request is routed on the routers' loop. Callers on other threads or loops wait for that
    through thread-safe futures.
    """

    def __init__(self, send: _Send, router: Router) -> None:
        """Internal: use `DeploymentHandle.remote`."""
        self._router = router
        self._cancelled = False
        # The replica's reply, once one has accepted the request.
        self._reply: ObjectRefGenerator[Any] | None = None
        self._pid = os.getpid()
        self._routing = _submit(self._route(send))

    def cancel(self) -> None:
        """Cancel the request. A method that has begun is interrupted only if it is async."""
        self._cancelled = True
        self._routing.cancel()
        self._cancel_at_replica()

    def cancelled(self) -> bool:
        """True if `cancel` was called, or if a task that awaited the response was cancelled."""
        return self._cancelled

    async def _route(self, send: _Send) -> ObjectRefGenerator[Any]:
        self._reply = await send()
        # `cancel` may have come from another thread just as a replica accepted.
        self._cancel_at_replica()
        return self._reply

    def _cancel_at_replica(self) -> None:
        if self._cancelled and self._reply:
            with contextlib.suppress(RayError):
                roost.cancel(self._reply)

    async def _next_ref(self) -> ObjectRef[Any] | None:
        return await anext(await self._accepted(), None)

    async def _accepted(self) -> ObjectRefGenerator[Any]:
        return await asyncio.shield(asyncio.wrap_future(self._routing))

    def _wait(self, future: concurrent.futures.Future[T], timeout_s: float | None) -> T:
        """Block this thread until `future` is done, and return its result."""
        self._check_process()
        # Waiting is apart from reading the result, so that a TimeoutError which the method raised
        # is not taken for the end of `timeout_s`.
        with (
            contextlib.suppress(concurrent.futures.CancelledError),
            self._explained_timeout(timeout_s),
        ):
            future.exception(timeout_s)
        with self._as_request_cancelled():
            return future.result()

    async def _await(self, future: concurrent.futures.Future[T]) -> T:
        """Await `future` on the caller's loop. Cancelling the caller cancels the request."""
        self._check_process()
        waiting = asyncio.wrap_future(future)
        try:
            await asyncio.wait([waiting])
        except asyncio.CancelledError:
            waiting.cancel()
            self.cancel()
            raise
        if not waiting.cancelled():
            # This marks an error as seen, so that asyncio does not log it.
            waiting.exception()
        with self._as_request_cancelled():
            return future.result()

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise RayServeException(
                f"this request to {self._router.deployment} was sent before a fork, "
                "so only the parent process gets its answer"
            )

    @contextlib.contextmanager
    def _explained_timeout(self, timeout_s: float | None) -> Iterator[None]:
        """Replace a TimeoutError with one that says what the request is waiting for."""
        try:
            yield
        except TimeoutError:
            where = "has not answered" if self._routing.done() else "has no replica with room"
            if problem := self._router.problem:
                where += f": {problem}"
            raise TimeoutError(f"after {timeout_s} s, {self._router.deployment} {where}") from None

    @contextlib.contextmanager
    def _as_request_cancelled(self) -> Iterator[None]:
        """Raise RequestCancelledError for a cancellation, unless the method itself raised that."""
        try:
            yield
        except (concurrent.futures.CancelledError, TaskCancelledError) as error:
            if isinstance(error, RayTaskError):
                raise
            raise self._cancelled_error() from None

    def _cancelled_error(self) -> RequestCancelledError:
        return RequestCancelledError(f"the request to {self._router.deployment} was cancelled")

    def __reduce__(self) -> NoReturn:
        raise RayServeException(
            f"a {type(self).__name__} cannot be serialized: give it to a handle as an argument "
            "of its own, or await it first"
        )


class DeploymentResponse(_Response, Generic[T]):
    """The future result of one request.

    Await it, call `result()`, or pass it as an argument to another handle's `remote`.
    """

    def result(self, *, timeout_s: float | None = None) -> T:
        """Block until the method has returned, and return its value or raise what it raised.

        After `timeout_s` seconds this raises TimeoutError. The request goes on, so you can ask
        again or cancel it. In async code, await the response instead.
        """
        return self._wait(self._value, timeout_s)

    def __await__(self) -> Generator[Any, None, T]:
        return self._await(self._value).__await__()

    async def _to_object_ref(self) -> ObjectRef[T]:
        """Return a reference to the result, which a task or an actor can take with no copy here."""
        return await self._await(_submit(self._shared_ref()))

    def _to_object_ref_sync(self, _timeout_s: float | None = None) -> ObjectRef[T]:
        return self._wait(_submit(self._shared_ref()), _timeout_s)

    @functools.cached_property
    def _ref(self) -> "asyncio.Task[ObjectRef[Any] | None]":
        """The one task that takes the reply's item. Only the routers' loop may read this."""
        return asyncio.create_task(self._next_ref())

    @functools.cached_property
    def _value(self) -> concurrent.futures.Future[T]:
        async def fetch() -> T:
            return await (await self._shared_ref())

        return _submit(fetch())

    async def _shared_ref(self) -> ObjectRef[T]:
        if (ref := await asyncio.shield(self._ref)) is None:
            raise self._cancelled_error()
        return ref


class DeploymentResponseGenerator(_Response, Generic[T]):
    """The items that a generator method yields. Read them with `for` or `async for`.

    The method keeps running even if nobody reads, so `cancel()` one that never ends.
    """

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        for item in self._wait(_submit(self._next_item()), None):
            return item
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        for item in await self._await(_submit(self._next_item())):
            return item
        raise StopAsyncIteration

    def __await__(self) -> NoReturn:
        raise TypeError("a DeploymentResponseGenerator is read with `async for`, not with `await`")

    async def _next_item(self) -> list[T]:
        """Return the next item in a list, or [] at the end: a future cannot carry StopIteration."""
        return [await ref] if (ref := await self._next_ref()) else []


async def _send(
    router: Router, request: RequestMetadata, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ObjectRefGenerator[Any]:
    resolved = [await _resolved(each) for each in args]
    named = {name: await _resolved(each) for name, each in kwargs.items()}
    return (await router.send(request, resolved, named))[1]


async def _resolved(argument: Any) -> Any:
    """Turn a response into a reference, so that the replica fetches that result itself."""
    return await argument._shared_ref() if isinstance(argument, DeploymentResponse) else argument


def _submit(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Run a coroutine on the routers' loop, which starts at the first use."""
    with _router_loop_lock:
        loop = _router_loop()
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


@functools.cache
def _router_loop() -> asyncio.AbstractEventLoop:
    return loops.start_loop("roost-serve-routers")


def _router_of(deployment: DeploymentId) -> Router:
    """Return the router, and so the queue, that this job's handles to the deployment share."""
    if not roost.is_initialized():
        raise RaySystemError(f"a handle to {deployment} was used without roost.init()")
    routers = _routers_of(roost.get_runtime_context().get_job_id())
    return routers.get(deployment) or routers.setdefault(deployment, Router(deployment))


@functools.lru_cache(maxsize=1)
def _routers_of(job_id: str) -> dict[DeploymentId, Router]:
    """Return this job's routers. The cache keeps one job, so a new job starts with none."""
    return {}


def _reset_after_fork() -> None:
    """Drop the parent's routers: a child has their loop with no thread, and maybe a locked lock."""
    global _router_loop_lock
    _router_loop_lock = threading.Lock()
    _router_loop.cache_clear()
    _routers_of.cache_clear()


os.register_at_fork(after_in_child=_reset_after_fork)


def __dir__() -> list[str]:
    return __all__
