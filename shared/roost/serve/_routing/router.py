"""Finds a replica for each request, for handles and for the proxy alike.

A router knows only its own requests, so the replica decides whether it has a free slot. A replica
that accepts a request then waits for the router to tell it to begin. Its acceptance can be lost
with its node, but the router always knows what it has said itself. So a request goes to another
replica only if it was never told to begin, and none runs twice.
"""

import asyncio
import contextlib
import contextvars
import random
import uuid
from collections import deque
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import roost
from roost import ObjectRefGenerator
from roost.actor import ActorHandle
from roost.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError
from roost.sdk.client.printing import say
from roost.serve._common import discovery
from roost.serve._common.messages import Admission, DeploymentId, DeploymentTargets, RequestMetadata
from roost.serve._routing import subscriptions
from roost.serve.exceptions import BackPressureError, DeploymentUnavailableError, RayServeException

DEFAULT_MAX_QUEUED = 100_000
# At least this many requests may wait for a router's first targets, so that a burst which the
# replicas could take is not refused for coming first.
_MIN_STARTUP_QUEUE = 1000
_REPORT_EVERY_S = 0.25
# How long a request waits at a full replica, when every replica with a slot has refused it.
_ADMISSION_TIMEOUT_S = 0.2
# How long a replica's count of other routers' requests is believed.
_OTHER_REQUESTS_TTL_S = 1.0
# How long a replica is taken to have a model because it was sent a request for it. By then, the
# controller has said which models it has.
_SENT_MODEL_TTL_S = 2.0


@dataclass(eq=False)
class _RoutedReplica:
    """One replica as a router sees it."""

    actor: ActorHandle[Any]
    # The slots that this router has taken: its requests that were sent there and have not ended.
    in_flight: int = 0
    # The requests of other routers, as of the replica's last admission.
    other_requests: int = 0
    other_requests_expire_s: float = 0.0
    # Whether it has died or is draining, which the router can learn before the controller says so.
    gone: bool = False
    # Its multiplexed models, as the controller has published them.
    models: frozenset[str] = frozenset()
    # The models that it was lately sent requests for, each with when that expires, soonest first.
    sent_models: dict[str, float] = field(default_factory=dict)

    def load(self, now_s: float) -> int:
        return self.in_flight + (self.other_requests if now_s < self.other_requests_expire_s else 0)

    def rank_for(self, model_id: str, now_s: float) -> tuple[int, int]:
        """Rank a replica with the model first, then one that is getting it, then the emptiest."""
        sent = self.sent_models
        while sent and sent[oldest := next(iter(sent))] <= now_s:
            del sent[oldest]
        if model_id in self.models:
            return 0, 0
        return (1, 0) if model_id in sent else (2, len(self.models.union(sent)))

    def note_sent(self, model_id: str, now_s: float) -> None:
        self.sent_models.pop(model_id, None)
        self.sent_models[model_id] = now_s + _SENT_MODEL_TTL_S


class Router:
    """Sends one process's requests to a deployment, and queues them while its replicas are full.

    A router belongs to the event loop that first sends through it.
    """

    def __init__(self, deployment: DeploymentId, max_queued: int = DEFAULT_MAX_QUEUED) -> None:
        """`max_queued` applies to a deployment that sets no `max_queued_requests`."""
        self.deployment = deployment
        self._max_queued = max_queued
        self._id = uuid.uuid4().hex
        # With a generator of its own, routing neither follows nor disturbs a program's seed.
        self._random = random.Random()
        self._targets: DeploymentTargets | None = None
        self._replicas: dict[str, _RoutedReplica] = {}
        # The requests that wait for a slot, oldest first, each with the id of its model.
        self._waiters: deque[tuple[asyncio.Future[_RoutedReplica], str]] = deque()
        # The number of those, plus the requests that a replica has refused and that try again.
        self._queued = 0
        self._targets_known = asyncio.Event()
        # The number of requests that wait for the first targets. Until those come, the deployment's
        # `max_queued_requests` is not known.
        self._awaiting_targets = 0
        self._subscription: asyncio.Task[None] | None = None
        self._reporting: asyncio.Task[None] | None = None

    @property
    def queued(self) -> int:
        return self._queued

    @property
    def problem(self) -> str:
        """Why no replica is running, if that is so and the controller knows."""
        targets = self._targets
        return (targets.failure or targets.problem) if targets else ""

    @property
    def infeasible(self) -> bool:
        """True if no replica runs, and the cluster as it is set up can never start one."""
        return bool(self._targets and self._targets.infeasible)

    async def send(
        self,
        request: RequestMetadata,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        max_unread: int = 0,
    ) -> tuple[ActorHandle[Any], ObjectRefGenerator[Any]]:
        """Send a request. Once a replica has accepted it, return that and the reply's items.

        With `max_unread`, the replica pauses while that many items are unread. Raises
        BackPressureError if the queue is full, and RayServeException if the deployment is missing
        or unavailable.
        """
        await self._wait_for_targets()
        refused: set[_RoutedReplica] = set()
        with contextlib.ExitStack() as queueing:
            queued = False
            while True:
                replica = self._take_slot(refused, request.model_id)
                if not queued and (refused or replica is None):
                    queueing.enter_context(self._counted_as_queued(replica))
                    queued = True
                replica = replica or await self._wait_for_slot(bool(refused), request.model_id)
                admission_timeout_s = _ADMISSION_TIMEOUT_S if replica in refused else 0.0
                call = replica.actor.answer.options(
                    name=f"{self.deployment}.{request.method}",
                    _generator_backpressure_num_objects=max_unread or None,
                )
                try:
                    reply: ObjectRefGenerator[Any] = call.remote(
                        request, admission_timeout_s, *args, **kwargs
                    )
                except BaseException:
                    self._return_slot(replica)
                    raise
                if await self._is_accepted(replica, reply):
                    return replica.actor, reply
                if not replica.gone:
                    refused.add(replica)

    def close(self) -> None:
        """Fail the requests that still wait. Those that were accepted go on."""
        if self._subscription:
            self._subscription.cancel()
        self._update(None)

    async def _wait_for_targets(self) -> None:
        """Subscribe to the deployment if need be, and wait for the controller's first answer."""
        if self._targets is not None:
            return
        if self._subscription is None:
            self._targets_known.clear()
            self._subscription = _in_background(self._subscribe())
        if self._awaiting_targets >= max(self._max_queued, _MIN_STARTUP_QUEUE):
            raise BackPressureError(self._awaiting_targets, self._awaiting_targets)
        self._awaiting_targets += 1
        try:
            await self._targets_known.wait()
        finally:
            self._awaiting_targets -= 1

    async def _subscribe(self) -> None:
        async for targets in subscriptions.subscribe(self.deployment):
            self._update(targets)
            if targets is None:
                return

    def _update(self, targets: DeploymentTargets | None) -> None:
        """Take new targets, and keep the counts of the replicas that stay. None fails waiters."""
        self._targets = targets
        self._replicas = {
            key: self._replicas.get(key) or _RoutedReplica(actor)
            for key, actor in (targets.replicas if targets else {}).items()
        }
        if targets is None:
            self._subscription = None
        else:
            for key, replica in self._replicas.items():
                replica.models = targets.models.get(key, frozenset())
        self._targets_known.set()
        self._wake_waiters()

    def _checked_targets(self) -> DeploymentTargets:
        """Return the targets, or raise if the deployment does not exist or is unavailable."""
        if self._targets is None:
            raise RayServeException(f"the deployment {self.deployment} does not exist")
        if self._targets.failure:
            raise DeploymentUnavailableError(
                f"the deployment {self.deployment} is unavailable: {self._targets.failure}"
            )
        return self._targets

    def _take_slot(self, refused: set[_RoutedReplica], model_id: str) -> _RoutedReplica | None:
        """Take a slot at the less busy of two random replicas, or return None if all are full.

        Replicas that have refused this request are chosen only if there is no other. For a model,
        the two are among those that rank best.
        """
        limit = self._checked_targets().max_ongoing_requests
        usable = [r for r in self._replicas.values() if r.in_flight < limit and not r.gone]
        if not usable:
            return None
        candidates = [each for each in usable if each not in refused] or usable
        now_s = asyncio.get_running_loop().time()
        if model_id:
            ranks = {each: each.rank_for(model_id, now_s) for each in candidates}
            best = min(ranks.values())
            candidates = [each for each, rank in ranks.items() if rank == best]
        pair = self._random.sample(candidates, min(len(candidates), 2))
        chosen = min(pair, key=lambda each: each.load(now_s))
        chosen.in_flight += 1
        if model_id:
            chosen.note_sent(model_id, now_s)
        return chosen

    def _return_slot(self, replica: _RoutedReplica, wake_waiters: bool = True) -> None:
        replica.in_flight -= 1
        if wake_waiters:
            self._wake_waiters()

    def _wake_waiters(self) -> None:
        """Give free slots to the waiting requests in order, or fail them if none can be served."""
        while self._waiters:
            first, model_id = self._waiters[0]
            if not first.done():
                try:
                    if (replica := self._take_slot(set(), model_id)) is None:
                        return
                    first.set_result(replica)
                except RayServeException as error:
                    first.set_exception(error)
            self._waiters.popleft()

    async def _wait_for_slot(self, first: bool, model_id: str) -> _RoutedReplica:
        """Wait in the queue for a slot, at its front if `first`."""
        waiter: asyncio.Future[_RoutedReplica] = asyncio.get_running_loop().create_future()
        self._waiters.insert(0 if first else len(self._waiters), (waiter, model_id))
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter.cancelled():
                with contextlib.suppress(ValueError):
                    self._waiters.remove((waiter, model_id))
            elif waiter.exception() is None:
                # The slot was granted between the cancellation and this task's waking.
                self._return_slot(waiter.result())
            raise

    @contextlib.contextmanager
    def _counted_as_queued(self, slot_at: _RoutedReplica | None) -> Iterator[None]:
        """Count a request as queued. If the queue is full, return its slot and raise."""
        targets = self._checked_targets()
        limit = self._max_queued if targets.max_queued_requests < 0 else targets.max_queued_requests
        if self._queued >= limit:
            if slot_at:
                self._return_slot(slot_at)
            raise BackPressureError(self._queued, limit)
        self._queued += 1
        if self._reporting is None or self._reporting.done():
            self._reporting = _in_background(self._report_queue())
        try:
            yield
        finally:
            self._queued -= 1

    async def _is_accepted(self, replica: _RoutedReplica, reply: ObjectRefGenerator[Any]) -> bool:
        """Wait for the replica's admission, and if it accepts, tell it to begin.

        Returns False only if the request has not run on this replica, and never will. The slot is
        returned on a refusal, or else when the reply ends.
        """
        loop = asyncio.get_running_loop()
        try:
            admission: Admission = await (await anext(reply))
            if admission.accepted and not await _begin(replica, admission.ticket):
                admission = admission._replace(accepted=False)
        except BaseException as error:
            replica.gone |= _is_replica_death(error)
            self._return_slot(replica)
            if isinstance(error, asyncio.CancelledError):
                with contextlib.suppress(RayError):
                    roost.cancel(reply)
            elif _is_replica_death(error):
                return False
            raise
        replica.gone |= admission.draining
        # A refused request still has its slot here, but the replica has not counted it.
        own_requests = replica.in_flight if admission.accepted else replica.in_flight - 1
        replica.other_requests = max(admission.ongoing - own_requests, 0)
        replica.other_requests_expire_s = loop.time() + _OTHER_REQUESTS_TTL_S
        if not admission.accepted:
            # This request is older than any waiter, so it chooses again before they are woken.
            self._return_slot(replica, wake_waiters=False)
            loop.call_soon(self._wake_waiters)
            return False

        def on_end(ended: asyncio.Future[None]) -> None:
            # The reader of the reply gets the error. Here it only has to be marked as seen.
            ended.exception()
            self._return_slot(replica)

        reply.completed().as_future().add_done_callback(on_end)
        return True

    async def _report_queue(self) -> None:
        """Report the queue's length for autoscaling until it is empty, and then once more.

        If the queued requests can never be answered, this also says so once on stderr.
        """
        controller: ActorHandle[Any] | None = None
        warned = False
        while self._targets and (self._queued or controller):
            queued = self._queued
            if queued and self.infeasible and not warned:
                warned = True
                say(
                    f"requests to {self.deployment} cannot be answered, as {self.problem}. "
                    "serve.status() has the fix."
                )
            if self._targets.autoscales and subscriptions.current_job():
                try:
                    controller = controller or await discovery.find_controller()
                    if controller:
                        await controller.report_queue.remote(self.deployment, self._id, queued)
                except RayError:
                    controller = None
            if not queued and not self._queued:
                return
            await asyncio.sleep(_REPORT_EVERY_S)


async def _begin(replica: _RoutedReplica, ticket: int) -> bool:
    """Tell the replica to run an accepted request. True if the request may have begun.

    If this call fails, the request counts as begun. The reply then reports the replica's death.
    """
    try:
        return bool(await replica.actor.begin.remote(ticket))
    except RayError as error:
        replica.gone |= _is_replica_death(error)
        return True


def _is_replica_death(error: BaseException) -> bool:
    """True if the error means that the replica has died.

    A RayTaskError never does: it comes from a failed argument, whichever other class it has.
    """
    return isinstance(error, RayActorError | OutOfMemoryError) and not isinstance(
        error, RayTaskError
    )


def _in_background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task outside the current request's context.

    Otherwise, cancelling the request that happened to start it would cancel the task's calls too.
    """
    return asyncio.create_task(work, context=contextvars.Context())
