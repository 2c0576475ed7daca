"""The actor that is one replica of a deployment.

Routers call `answer` and `begin`, the proxy calls `deliver`, and the controller calls the rest. The
actor's own loop only admits requests and answers the controller. The user's code runs apart from
it, in `UserCode`.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, NoReturn

import roost
from roost._pickled import pickled_as
from roost.sdk.client import stored_pickles
from roost.sdk.inspection.metric_buffer import metric_buffer
from roost.serve import context
from roost.serve._common import request_metrics
from roost.serve._common.actor_names import ReplicaName
from roost.serve._common.messages import (
    INDETERMINATE_CONFIG,
    Admission,
    LiveConfig,
    ReconfigureResult,
    ReplicaProfile,
    RequestKind,
    RequestMetadata,
)
from roost.serve._common.tracebacks import describe_error, hide_own_frames, print_failure
from roost.serve._common.websocket_messages import Message
from roost.serve._replica import multiplexing, request_context
from roost.serve._replica.http_handler import HttpHandler
from roost.serve._replica.limiter import RequestLimiter
from roost.serve._replica.user_code import UserCode
from roost.util import get_current_placement_group, placement_group_table

# How long an accepted request keeps its slot while the replica waits for its router's `begin`.
_BEGIN_TIMEOUT_S = 10.0
# A poll ends after this long, so that one from a controller that has gone does not stay for ever.
_POLL_TIMEOUT_S = 30.0


@pickled_as("ServeReplica")
class ServeReplica:
    """Runs a deployment's class or function, and limits how many requests are in it at a time.

    Stored handles list this actor's methods, so their names and parameters' order must stay.
    """

    async def __init__(  # type: ignore[misc]
        self,
        name: ReplicaName,
        target: Any,
        arguments: tuple[Any, Any],
        live_config: LiveConfig,
        resources: dict[str, float],
        first_check_timeout_s: float | None = None,
    ) -> None:
        """Construct, configure and health-check the user's object.

        All of start-up is in the constructor, so `roost why` says STARTING until it can serve.
        """
        replica_context = context.ReplicaContext(*name.deployment, context.ReplicaID(name.id))
        replica_context._max_ongoing_requests = live_config.max_ongoing_requests
        context._current = self._context = replica_context
        request_context.remember_constructor()
        self._deployment, self._resources = name.deployment, resources
        self._limiter = RequestLimiter(live_config.max_ongoing_requests)
        self._live_config = live_config
        self._reconfigure_lock = asyncio.Lock()
        self._tickets = itertools.count(1)
        self._unconfirmed: dict[int, asyncio.Future[None]] = {}
        self._shutdown_task: asyncio.Task[str] | None = None
        loop = asyncio.get_running_loop()
        self._models_changed = asyncio.Event()
        multiplexing.caches.on_change = lambda: loop.call_soon_threadsafe(self._models_changed.set)
        # A `sys.exit()` on the user's loop is raised again on the actor's own, where it ends the
        # replica as it would any actor.
        user = self._user = UserCode(lambda request: loop.call_soon_threadsafe(_raise, request))
        try:
            await user.run(user.construct(target, *arguments))
            replica_context.servable_object = user.target
            self._http_handler = HttpHandler(user.target, user.call)
            await user.run(self._http_handler.start())
            if live_config.user_config is not None:
                await self._reconfigure(live_config.user_config)
            # A late check is not cancelled, as that would wait for a plain method's thread.
            checking = asyncio.create_task(_error_of(user.check_health()))
            await asyncio.wait([checking], timeout=first_check_timeout_s)
            if not checking.done():
                raise TimeoutError(f"check_health did not return in {first_check_timeout_s:g} s")
            if (failure := checking.result()) is not None:
                raise failure
        except SystemExit as error:
            # Left as a SystemExit, its text would be lost, and only an exit code reported.
            hide_own_frames(error)
            raise RuntimeError(describe_error(error)) from error
        except Exception as error:
            hide_own_frames(error)
            raise

    async def answer(
        self, request: RequestMetadata, timeout_s: float, /, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[Any]:
        """Handle one request: yield an Admission, and then the result or the items.

        A full replica waits up to `timeout_s` for a slot before it refuses. An accepted request
        runs only once its router has called `begin`.
        """
        limiter, user = self._limiter, self._user
        if not await limiter.enter(timeout_s):
            yield Admission(False, limiter.ongoing, draining=limiter.closed)
            return
        ticket = next(self._tickets)
        confirmed = self._unconfirmed[ticket] = asyncio.get_running_loop().create_future()
        began_s = None
        try:
            yield Admission(True, limiter.ongoing, ticket=ticket)
            await asyncio.wait([confirmed], timeout=_BEGIN_TIMEOUT_S)
            if not confirmed.done():
                return
            began_s = time.perf_counter()
            request_metrics.current.set((*self._deployment, request.route))
            if request.model_id:
                request_context.model_id.set(request.model_id)
            if request.kind is RequestKind.UNARY:
                yield await user.result_of(request.method, args, kwargs)
                return
            items: AsyncGenerator[Any]
            if request.kind is RequestKind.HTTP:
                items = self._http_handler.handle(*args)
            elif request.kind is RequestKind.WEBSOCKET:
                items = self._http_handler.handle_websocket(*args)
            else:
                items = user.items_of(request.method, args, kwargs)
            async with contextlib.aclosing(user.stream(items)) as streamed:
                async for item in streamed:
                    yield item
        except Exception as error:
            request_metrics.count_error(error)
            hide_own_frames(error)
            print_failure(f"{request.method}()", error)
            raise
        finally:
            self._unconfirmed.pop(ticket, None)
            limiter.leave()
            if began_s is not None:
                request_metrics.count_request(*self._deployment, request.route, began_s)

    async def begin(self, ticket: int) -> bool:
        """Let an accepted request run. Return False if it has lost its slot, and will never run."""
        if confirmed := self._unconfirmed.pop(ticket, None):
            confirmed.set_result(None)
        return confirmed is not None

    async def deliver(self, session_id: str, messages: list[Message] | None) -> None:
        """Take what a WebSocket's client has sent. See `WebSocketSession.deliver`."""
        await self._user.run(self._http_handler.deliver(session_id, messages))

    async def profile(self) -> ReplicaProfile:
        """Return where this replica runs, and with which config and resources."""
        node_ids = [roost.get_runtime_context().get_node_id()]
        if group := get_current_placement_group():
            table = await asyncio.to_thread(placement_group_table, group)
            node_ids += table["bundles_to_node_id"].values()
        distinct = tuple(dict.fromkeys(node_ids))
        return ReplicaProfile(self._live_config, distinct, self._resources, self._limiter.closed)

    async def tune(self, live_config: LiveConfig, timeout_s: float) -> ReconfigureResult:
        """Take another live config. A new `user_config` is applied between requests.

        New requests are paused for that, and the ongoing ones get `timeout_s` to end.
        """
        async with self._reconfigure_lock:
            before = self._live_config
            user_config = live_config.user_config
            if user_config is not None and user_config != before.user_config:
                self._live_config = INDETERMINATE_CONFIG
                if not await self._limiter.pause(timeout_s):
                    self._resume_with(before)
                    return ReconfigureResult(before, pause_timed_out=True)
                # A `reconfigure` that raises may have done half its work, so requests stay paused.
                if error := await _error_text_of(self._reconfigure(user_config)):
                    return ReconfigureResult(INDETERMINATE_CONFIG, error)
            self._resume_with(live_config)
            return ReconfigureResult(live_config)

    async def check_health(self) -> str:
        """Run the user's health check. Return the text of its error, or "" if it passed."""
        return await _error_text_of(self._user.check_health())

    async def load_over(self, period_s: float) -> float:
        """Wait for `period_s`, and return the mean number of ongoing requests in that time."""
        began_s, before = time.monotonic(), self._limiter.request_seconds()
        await asyncio.sleep(period_s)
        return (self._limiter.request_seconds() - before) / (time.monotonic() - began_s)

    async def models_after(self, known: frozenset[str]) -> frozenset[str]:
        """Return the ids of the multiplexed models once they are not `known`, or on a timeout."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_TIMEOUT_S):
                while multiplexing.caches.model_ids == known:
                    self._models_changed.clear()
                    await self._models_changed.wait()
        return multiplexing.caches.model_ids

    async def finish(self) -> None:
        """Take no more requests, and return when the last one has ended."""
        await self._limiter.close(0)

    async def drain(self, linger_s: float, websockets_s: float) -> str:
        """Finish the ongoing requests and clean up. Return the clean-up's error text, or "".

        This takes at least `linger_s`. WebSockets that are still open after `websockets_s` are
        closed. It is done once, even if a new controller asks again.
        """
        if self._shutdown_task is None:
            shutting_down = self._shut_down(linger_s, websockets_s)
            self._shutdown_task = asyncio.create_task(_error_text_of(shutting_down))
        error = await asyncio.shield(self._shutdown_task)
        metric_buffer.flush()
        return error

    async def _shut_down(self, linger_s: float, websockets_s: float) -> None:
        closing = asyncio.create_task(self._limiter.close(linger_s))
        await asyncio.wait([closing], timeout=websockets_s)
        if not closing.done():
            await self._user.run(self._http_handler.close_websockets())
            await closing
        try:
            if self._http_handler.has_lifespan:
                await self._user.run(self._http_handler.stop())
        finally:
            try:
                await self._user.destroy()
            finally:
                if multiplexing.caches.model_ids:
                    await self._user.run(multiplexing.caches.unload_all())

    async def _reconfigure(self, user_config: bytes) -> None:
        await self._user.run(self._user.reconfigure(stored_pickles.loads(user_config)))

    def _resume_with(self, live_config: LiveConfig) -> None:
        self._live_config = live_config
        self._context._max_ongoing_requests = live_config.max_ongoing_requests
        self._limiter.resume(live_config.max_ongoing_requests)


def _raise(error: BaseException) -> NoReturn:
    raise error


async def _error_of(work: Awaitable[None]) -> BaseException | None:
    """Await `work`, and return what it raised, if anything. Only our own cancellation escapes."""
    try:
        await work
    except BaseException as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return error
    return None


async def _error_text_of(work: Awaitable[None]) -> str:
    """Like `_error_of`, as text, so that the controller never unpickles a user's object."""
    error = await _error_of(work)
    return "" if error is None else describe_error(error)
