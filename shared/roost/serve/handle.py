"""Handles to deployments, and the responses that calls through them give."""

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
from roost.serve import _loops
from roost.serve._records import DeploymentId, Kind, Request
from roost.serve._router import Router
from roost.serve.exceptions import RayServeException, RequestCancelledError

__all__ = ["DeploymentHandle", "DeploymentResponse", "DeploymentResponseGenerator"]

T = TypeVar("T")
_Send = Callable[[], Awaitable[ObjectRefGenerator[Any]]]

_UNSUPPORTED = frozenset({"multiplexed_model_id", "session_id", "use_new_handle_api"})
_starting = threading.Lock()


class DeploymentHandle(Generic[T]):
    """Calls a deployment's replicas. It may be pickled, and outlasts updates of the deployment."""

    def __init__(
        self, deployment_name: str, app_name: str, _method: str = "__call__", _stream: bool = False
    ) -> None:
        """Internal: use `serve.run`, `get_app_handle` or `get_deployment_handle`."""
        self.deployment_name = deployment_name
        self.app_name = app_name
        self._method = _method
        self._stream = _stream

    def options(
        self, *, method_name: str | None = None, stream: bool | None = None, **others: Any
    ) -> Self:
        """A handle to another method, or with `stream` to one that yields."""
        for name, value in others.items():
            check_unknown(name, value, ("method_name", "stream"), _UNSUPPORTED, TypeError)
        if not isinstance(method_name, str | None):
            raise TypeError(f"method_name must be a str, not {method_name!r}")
        streams = self._stream if stream is None else bool(stream)
        return type(self)(self.deployment_name, self.app_name, method_name or self._method, streams)

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Send a request. An argument that is another call's response arrives as its result."""
        if any(isinstance(a, DeploymentResponseGenerator) for a in (*args, *kwargs.values())):
            raise RayServeException("a DeploymentResponseGenerator cannot be an argument")
        router = _router_of(DeploymentId(self.app_name, self.deployment_name))
        request = Request(Kind.STREAM if self._stream else Kind.UNARY, self._method)
        kind = DeploymentResponseGenerator if self._stream else DeploymentResponse
        return kind(functools.partial(_send, router, request, args, kwargs), router)

    def broadcast(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Roost does not support DeploymentHandle.broadcast")

    def __getattr__(self, name: str) -> Self:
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

    def _fields(self) -> tuple[str, str, str, bool]:
        return self.deployment_name, self.app_name, self._method, self._stream

    def __repr__(self) -> str:
        return f"DeploymentHandle(deployment={self.deployment_name!r}, app={self.app_name!r})"


class _Response:
    """Its request is routed on the routers' loop, which any thread or other loop may wait for."""

    def __init__(self, send: _Send, router: Router) -> None:
        """Internal."""
        self._router = router
        self._cancelled = False
        self._sent: ObjectRefGenerator[Any] | None = None
        self._pid = os.getpid()
        self._reply = _submit(self._noted(send))

    def cancel(self) -> None:
        """Withdraw the request. A method that has begun is interrupted only if it is async."""
        self._cancelled = True
        self._reply.cancel()
        self._interrupt()

    def cancelled(self) -> bool:
        return self._cancelled

    async def _noted(self, send: _Send) -> ObjectRefGenerator[Any]:
        self._sent = await send()
        # `cancel` may have come from another thread just as a replica accepted.
        self._interrupt()
        return self._sent

    def _interrupt(self) -> None:
        if self._cancelled and self._sent:
            with contextlib.suppress(RayError):
                roost.cancel(self._sent)

    async def _next_ref(self) -> ObjectRef[Any] | None:
        return await anext(await self._accepted(), None)

    async def _accepted(self) -> ObjectRefGenerator[Any]:
        return await asyncio.shield(asyncio.wrap_future(self._reply))

    def _wait(self, future: concurrent.futures.Future[T], timeout_s: float | None) -> T:
        self._check_process()
        # The method may raise a TimeoutError of its own, so that says nothing here.
        with contextlib.suppress(concurrent.futures.CancelledError), self._late(timeout_s):
            future.exception(timeout_s)
        with self._named_cancellation():
            return future.result()

    async def _await(self, future: concurrent.futures.Future[T]) -> T:
        """Whoever cancels the waiting task cancels the request."""
        self._check_process()
        waiting = asyncio.wrap_future(future)
        try:
            await asyncio.wait([waiting])
        except asyncio.CancelledError:
            waiting.cancel()
            self.cancel()
            raise
        if not waiting.cancelled():
            waiting.exception()
        with self._named_cancellation():
            return future.result()

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise RayServeException(
                f"this request to {self._router.deployment} was sent before a fork, "
                "so only the parent process gets its answer"
            )

    @contextlib.contextmanager
    def _late(self, timeout_s: float | None) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            where = "has not answered" if self._reply.done() else "has no replica with room"
            if trouble := self._router.trouble:
                where += f": {trouble}"
            raise TimeoutError(f"after {timeout_s} s, {self._router.deployment} {where}") from None

    @contextlib.contextmanager
    def _named_cancellation(self) -> Iterator[None]:
        try:
            yield
        except (concurrent.futures.CancelledError, TaskCancelledError) as error:
            if isinstance(error, RayTaskError):
                raise
            raise self._cancellation() from None

    def _cancellation(self) -> RequestCancelledError:
        return RequestCancelledError(f"the request to {self._router.deployment} was cancelled")

    def __reduce__(self) -> NoReturn:
        raise RayServeException(
            f"a {type(self).__name__} cannot be serialized: give it to a handle as an argument "
            "of its own, or await it first"
        )


class DeploymentResponse(_Response, Generic[T]):
    """The result of one request, to await or to read with `result`."""

    def result(self, *, timeout_s: float | None = None) -> T:
        """Raises what the method raised, or TimeoutError, after which the request goes on."""
        return self._wait(self._value, timeout_s)

    def __await__(self) -> Generator[Any, None, T]:
        return self._await(self._value).__await__()

    async def _to_object_ref(self) -> ObjectRef[T]:
        """For a task or an actor to take the result, with no copy of it made here."""
        return await self._await(_submit(self._shared_ref()))

    def _to_object_ref_sync(self, _timeout_s: float | None = None) -> ObjectRef[T]:
        return self._wait(_submit(self._shared_ref()), _timeout_s)

    @functools.cached_property
    def _ref(self) -> "asyncio.Task[ObjectRef[Any] | None]":
        """On the routers' loop, so that the reply's one item is taken once."""
        return asyncio.create_task(self._next_ref())

    @functools.cached_property
    def _value(self) -> concurrent.futures.Future[T]:
        async def fetch() -> T:
            return await (await self._shared_ref())

        return _submit(fetch())

    async def _shared_ref(self) -> ObjectRef[T]:
        if (ref := await asyncio.shield(self._ref)) is None:
            raise self._cancellation()
        return ref


class DeploymentResponseGenerator(_Response, Generic[T]):
    """The items that a method yields, for `for` or `async for`."""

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
        """Empty at the end, as a future cannot carry StopIteration."""
        return [await ref] if (ref := await self._next_ref()) else []


async def _send(
    router: Router, request: Request, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ObjectRefGenerator[Any]:
    resolved = [await _resolved(each) for each in args]
    return await router.send(request, resolved, {k: await _resolved(v) for k, v in kwargs.items()})


async def _resolved(argument: Any) -> Any:
    """The replica fetches the result itself, from the node that has it."""
    return await argument._shared_ref() if isinstance(argument, DeploymentResponse) else argument


def _submit(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    with _starting:
        loop = _routers_loop()
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


@functools.cache
def _routers_loop() -> asyncio.AbstractEventLoop:
    return _loops.start_loop("roost-serve-routers")


def _router_of(deployment: DeploymentId) -> Router:
    """All handles to one deployment share a router, and so a queue."""
    if not roost.is_initialized():
        raise RaySystemError(f"a handle to {deployment} was used without roost.init()")
    routers = _routers_of(roost.get_runtime_context().get_job_id())
    return routers.get(deployment) or routers.setdefault(deployment, Router(deployment))


@functools.lru_cache(maxsize=1)
def _routers_of(job_id: str) -> dict[DeploymentId, Router]:
    return {}


def _forget_parents_routers() -> None:
    """A forked child has their loop without its thread, and perhaps a lock that is held."""
    global _starting
    _starting = threading.Lock()
    _routers_loop.cache_clear()
    _routers_of.cache_clear()


os.register_at_fork(after_in_child=_forget_parents_routers)


def __dir__() -> list[str]:
    return __all__
