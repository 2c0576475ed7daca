"""Internal. Finds a replica for each request, for handles and for the proxy alike.

A router knows only its own requests, so the replica has the last word on whether it has room. A
replica that accepts a request then waits for the router to tell it to begin. Its acceptance can be
lost with its node, but the router always knows what it has said itself. So a request goes to
another replica only if it was never told to begin, and none runs twice.
"""

import asyncio
import contextlib
import contextvars
import random
import uuid
from collections import deque
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import roost
from roost import ObjectRefGenerator
from roost.actor import ActorHandle
from roost.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError
from roost.sdk.client.printing import say
from roost.serve import _link
from roost.serve._records import Admission, DeploymentId, Request, Targets
from roost.serve.exceptions import BackPressureError, DeploymentUnavailableError, RayServeException

DEFAULT_MAX_QUEUED = 100_000
# A burst that the replicas have room for must not be refused for being the first.
_EARLY_BURST = 1000
_REPORT_EVERY_S = 0.25
# How long a request stands in line at a full replica, when it has no other to try.
_PATIENCE_S = 0.2
# For how long a replica's word on its other callers counts.
_OTHERS_KNOWN_FOR_S = 1.0


@dataclass(eq=False)
class _Replica:
    actor: ActorHandle[Any]
    # This router's requests that it has been offered, and has not finished.
    offered: int = 0
    others: int = 0
    others_until_s: float = 0.0
    gone: bool = False

    def load(self, now_s: float) -> int:
        return self.offered + (self.others if now_s < self.others_until_s else 0)


class Router:
    """It belongs to the event loop that first sends through it."""

    def __init__(self, deployment: DeploymentId, max_queued: int = DEFAULT_MAX_QUEUED) -> None:
        """`max_queued` holds for a deployment that sets no `max_queued_requests`."""
        self.deployment = deployment
        self._max_queued = max_queued
        self._name = uuid.uuid4().hex
        # Its own, so that a program's seeded numbers neither steer it nor are used up by it.
        self._random = random.Random()
        self._targets: Targets | None = None
        self._replicas: dict[str, _Replica] = {}
        # The requests that wait for a place, oldest first.
        self._line: deque[asyncio.Future[_Replica]] = deque()
        # Those, and the ones that a full replica has turned away.
        self._queued = 0
        self._informed = asyncio.Event()
        # The requests that wait for the controller's first word, which has the deployment's limits.
        self._early = 0
        self._following: asyncio.Task[None] | None = None
        self._reporting: asyncio.Task[None] | None = None

    @property
    def queued(self) -> int:
        return self._queued

    @property
    def trouble(self) -> str:
        """Why no replica is running, if that is so and the controller knows."""
        targets = self._targets
        return (targets.failure or targets.trouble) if targets else ""

    @property
    def hopeless(self) -> bool:
        """Whether no replica runs, and the cluster as it is set up can never start one."""
        return bool(self._targets and self._targets.hopeless)

    async def send(
        self, request: Request, args: Sequence[Any], kwargs: Mapping[str, Any], max_unread: int = 0
    ) -> ObjectRefGenerator[Any]:
        """The reply's items, once a replica has accepted. It pauses at `max_unread`, if given."""
        await self._inform()
        refused: set[_Replica] = set()
        with contextlib.ExitStack() as queueing:
            queued = False
            while True:
                replica = self._take_place(refused)
                if not queued and (refused or replica is None):
                    queueing.enter_context(self._in_queue(replica))
                    queued = True
                replica = replica or await self._wait_for_place(first=bool(refused))
                patience_s = _PATIENCE_S if replica in refused else 0.0
                call = replica.actor.answer.options(
                    name=f"{self.deployment}.{request.method}",
                    _generator_backpressure_num_objects=max_unread or None,
                )
                try:
                    reply: ObjectRefGenerator[Any] = call.remote(
                        request, patience_s, *args, **kwargs
                    )
                except BaseException:
                    self._give_back(replica)
                    raise
                if await self._is_accepted(replica, reply):
                    return reply
                if not replica.gone:
                    refused.add(replica)

    def close(self) -> None:
        """Fails the requests that still wait. Those that were accepted go on."""
        if self._following:
            self._following.cancel()
        self._update(None)

    async def _inform(self) -> None:
        if self._targets is not None:
            return
        if self._following is None:
            self._informed.clear()
            self._following = _in_background(self._follow())
        if self._early >= max(self._max_queued, _EARLY_BURST):
            raise BackPressureError(self._early, self._early)
        self._early += 1
        try:
            await self._informed.wait()
        finally:
            self._early -= 1

    async def _follow(self) -> None:
        async for targets in _link.follow(self.deployment):
            self._update(targets)
            if targets is None:
                return

    def _update(self, targets: Targets | None) -> None:
        self._targets = targets
        self._replicas = {
            key: self._replicas.get(key) or _Replica(actor)
            for key, actor in (targets.replicas if targets else {}).items()
        }
        if targets is None:
            self._following = None
        self._informed.set()
        self._serve_line()

    def _checked_targets(self) -> Targets:
        if self._targets is None:
            raise RayServeException(f"the deployment {self.deployment} does not exist")
        if self._targets.failure:
            raise DeploymentUnavailableError(
                f"the deployment {self.deployment} is unavailable: {self._targets.failure}"
            )
        return self._targets

    def _take_place(self, refused: set[_Replica]) -> _Replica | None:
        """At the less busy of two that have room, by choice ones that have not refused."""
        most = self._checked_targets().max_ongoing_requests
        free = [each for each in self._replicas.values() if each.offered < most and not each.gone]
        if not (free := [each for each in free if each not in refused] or free):
            return None
        now_s = asyncio.get_running_loop().time()
        chosen = min(
            self._random.sample(free, min(len(free), 2)), key=lambda each: each.load(now_s)
        )
        chosen.offered += 1
        return chosen

    def _give_back(self, replica: _Replica, serve_line: bool = True) -> None:
        replica.offered -= 1
        if serve_line:
            self._serve_line()

    def _serve_line(self) -> None:
        while self._line:
            if not (first := self._line[0]).done():
                try:
                    if (replica := self._take_place(set())) is None:
                        return
                    first.set_result(replica)
                except RayServeException as error:
                    first.set_exception(error)
            self._line.popleft()

    async def _wait_for_place(self, first: bool) -> _Replica:
        place: asyncio.Future[_Replica] = asyncio.get_running_loop().create_future()
        self._line.insert(0 if first else len(self._line), place)
        try:
            return await place
        except asyncio.CancelledError:
            if place.cancelled():
                with contextlib.suppress(ValueError):
                    self._line.remove(place)
            elif place.exception() is None:
                self._give_back(place.result())
            raise

    @contextlib.contextmanager
    def _in_queue(self, held: _Replica | None) -> Iterator[None]:
        targets = self._checked_targets()
        most = self._max_queued if targets.max_queued_requests < 0 else targets.max_queued_requests
        if self._queued >= most:
            if held:
                self._give_back(held)
            raise BackPressureError(self._queued, most)
        self._queued += 1
        if self._reporting is None or self._reporting.done():
            self._reporting = _in_background(self._report_queue())
        try:
            yield
        finally:
            self._queued -= 1

    async def _is_accepted(self, replica: _Replica, reply: ObjectRefGenerator[Any]) -> bool:
        """False only if the request has not run on this replica, and never will."""
        loop = asyncio.get_running_loop()
        try:
            admission: Admission = await (await anext(reply))
            if admission.accepted and not await _begin(replica, admission.ticket):
                admission = admission._replace(accepted=False)
        except BaseException as error:
            replica.gone |= _is_death(error)
            self._give_back(replica)
            if isinstance(error, asyncio.CancelledError):
                with contextlib.suppress(RayError):
                    roost.cancel(reply)
            elif _is_death(error):
                return False
            raise
        replica.gone |= admission.draining
        replica.others = max(admission.ongoing - replica.offered + (not admission.accepted), 0)
        replica.others_until_s = loop.time() + _OTHERS_KNOWN_FOR_S
        if not admission.accepted:
            # This request is older than any in the line, so it chooses again before they do.
            self._give_back(replica, serve_line=False)
            loop.call_soon(self._serve_line)
            return False

        def on_end(ended: asyncio.Future[None]) -> None:
            # The reader of the reply gets the error. Here it only has to be marked as seen.
            ended.exception()
            self._give_back(replica)

        reply.completed().as_future().add_done_callback(on_end)
        return True

    async def _report_queue(self) -> None:
        """States the queue's length for as long as it has one, and then once more."""
        controller: ActorHandle[Any] | None = None
        warned = False
        while self._targets and (self._queued or controller):
            queued = self._queued
            if queued and self.hopeless and not warned:
                warned = True
                say(
                    f"requests to {self.deployment} cannot be answered, as {self.trouble}. "
                    "serve.status() has the fix."
                )
            if self._targets.autoscales and _link.current_job():
                try:
                    controller = controller or await _link.find_controller()
                    if controller:
                        await controller.report_queue.remote(self.deployment, self._name, queued)
                except RayError:
                    controller = None
            if not queued and not self._queued:
                return
            await asyncio.sleep(_REPORT_EVERY_S)


async def _begin(replica: _Replica, ticket: int) -> bool:
    """Whether the request may have begun. If the replica has died, the reply says so too."""
    try:
        return bool(await replica.actor.begin.remote(ticket))
    except RayError as error:
        replica.gone |= _is_death(error)
        return True


def _is_death(error: BaseException) -> bool:
    """A RayTaskError is about an argument, whichever other class it has."""
    return isinstance(error, RayActorError | OutOfMemoryError) and not isinstance(
        error, RayTaskError
    )


def _in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Apart from the request that starts it, or cancelling that would cancel its calls."""
    return asyncio.create_task(work, context=contextvars.Context())
