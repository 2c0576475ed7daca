"""Keeps a route to each actor that this node's processes call, and keeps it in step with the GCS.

`kill` is here too, as it must be ordered with the calls.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from roost import protocol as p
from roost.core.explain.cause_words import cause_words
from roost.core.model.causes import ActorFailure
from roost.core.model.errors import Refused
from roost.core.model.states import ActorState
from roost.internal.calls_pb2 import ActorAnswer, Answer, Call, KillActor
from roost.internal.causes_pb2 import Cause
from roost.protocol import Failure, NodeRef, ObjectId, Value, failed
from roost_raylet.home.actor_route import ActorRoute
from roost_raylet.home.faults import fault, guarded
from roost_raylet.home.task_records import node_loss
from roost_raylet.home.task_state import PendingTask
from roost_raylet.home.tasks import Tasks
from roost_raylet.home.withdrawals import Withdrawals
from roost_raylet.objects.table import ObjectTable
from roost_raylet.ports import Cancellable, Gcs, Network

T = TypeVar("T")

# A route is kept while it is used, since a new one must ask the GCS for the way.
_IDLE_ROUTE_S = 300.0
_LAST_RESULTS_TIMEOUT_S = 1.0
_UNPLACED = (ActorState.PENDING, ActorState.RESTARTING)
_NEVER_CREATED = (Failure.ACTOR_DIED, Failure.ACTOR_REFUSED, Failure.IMPOSSIBLE)
# How calls fail for each `ActorAnswer.failure`. Any other death is ACTOR_DIED.
_DEATHS: dict[str, Failure] = {
    ActorFailure.REFUSED: Failure.ACTOR_REFUSED,
    ActorFailure.NODE_PREEMPTED: Failure.ACTOR_PREEMPTED,
    Failure.ACTOR_PREEMPTED: Failure.ACTOR_PREEMPTED,
    Failure.ACTOR_INIT_FAILED: Failure.ACTOR_INIT_FAILED,
    Failure.ENVIRONMENT_FAILED: Failure.ENVIRONMENT_FAILED,
    Failure.OUT_OF_MEMORY: Failure.OUT_OF_MEMORY,
}


class ActorCalls:
    """The routes of this home, one for each actor that it has lately called.

    A route first waits until the GCS knows its actor. It then goes round `_await_state`,
    `_await_last_results` and `_apply_state` once for each incarnation, until the actor dies or the
    route falls idle.
    """

    def __init__(
        self, peers: Network, gcs: Gcs, objects: ObjectTable, tasks: Tasks, withdrawals: Withdrawals
    ) -> None:
        self._peers = peers
        self._gcs = gcs
        self._objects = objects
        self._tasks = tasks
        self._withdrawals = withdrawals
        self._loop = tasks.loop
        self._routes: dict[ObjectId, ActorRoute] = {}
        # The routes, by the node where their actor was last found.
        self._routes_to: defaultdict[NodeRef, dict[ActorRoute, None]] = defaultdict(dict)
        self._last_found: dict[ActorRoute, NodeRef] = {}
        # For each route that waits for its actor's next state, when it is next checked for use.
        self._idle_timers: dict[ActorRoute, Cancellable] = {}

    def submit(self, pending: PendingTask) -> None:
        """Admit a call, and send it once it has its inputs and its turn."""
        if not self._tasks.admit(pending):
            return
        if (route := self._routes.get(pending.task.actor)) is None:
            route = ActorRoute(pending, self._tasks)
            route.on_unrecorded = partial(self._await_record, route)
            self._routes[route.actor] = self._tasks.queues[route.id] = route
            # A handle may reach this node before the GCS knows its actor. The handle's object gets
            # its value once the GCS does, so that is awaited before asking.
            on_created = self._guarded(route, partial(self._on_created, route))
            self._objects.when_loaded(route.actor, on_created)
        if route.death:
            self._tasks.fail(pending, route.death)
        else:
            route.enter(pending)
            self._tasks.await_inputs(pending, route.add)

    def kill(self, request: p.KillActor, reply: Callable[[p.Ack | p.Refusal], None]) -> None:
        """Kill an actor. After an Ack, no call from this node reaches that incarnation."""

        def refuse(error: Exception) -> None:
            reply(p.Refusal(fault(Failure.REFUSED, error).data.decode()))

        def on_created(_: Value) -> None:
            if request.restart:
                self._gcs.wait_restarts(p.hex_of(request.actor), 0, guarded(on_found, refuse))
            else:
                code = Cause.UNHEALTHY if request.sickness else Cause.KILLED
                send(Cause(code=code, text=request.sickness), 0)

        def on_found(answer: Answer | Refused) -> None:
            if isinstance(answer, Refused):
                reply(p.Ack())
                return
            incarnation = answer.actor.incarnation
            # If the actor waits to be placed, the kill is for the incarnation to come.
            if answer.actor.actor.state in _UNPLACED:
                incarnation += 1
            send(Cause(code=Cause.KILLED_TO_RESTART), incarnation)

        def send(cause: Cause, incarnation: int) -> None:
            kill = KillActor(
                id=p.hex_of(request.actor), cause=cause, restart_incarnation=incarnation
            )
            on_killed = partial(self._on_killed, request.actor, kill, lambda: reply(p.Ack()))
            self._gcs.call(Call(kill_actor=kill), guarded(on_killed, refuse))

        self._objects.when_loaded(request.actor, guarded(on_created, refuse))

    def on_death(self, node: NodeRef, detail: str) -> None:
        for route in self._routes_to.pop(node, ()):
            if route.node == node:
                # With no word from the host, any call may have begun, unless that is ruled out.
                begun = None if self._peers.may_have_begun(node) else ()
                route.lose_incarnation(detail, begun, cause=node_loss(node))

    def _on_killed(
        self, actor: ObjectId, kill: KillActor, then: Callable[[], None], answer: Answer | Refused
    ) -> None:
        """Update an actor's route with the GCS's answer to a kill, and call `then`."""
        route, incarnation = self._routes.get(actor), kill.restart_incarnation
        # A refusal means that the GCS never took the actor, or has forgotten it since it died.
        if route is None or isinstance(answer, Refused):
            then()
        elif answer.actor.actor.state == ActorState.DEAD:
            self._fail_route(route, answer.actor, then)
        else:
            if answer.actor.actor.restarts + answer.actor.actor.preemptions >= incarnation:
                if route.incarnation == incarnation:
                    route.lose_incarnation(cause_words(kill.cause))
                route.on_end_recorded(incarnation)
            then()

    def _await_record(self, route: ActorRoute, incarnation: int) -> None:
        """Tell a route when the GCS has recorded the end of an incarnation."""
        # The GCS refuses only if it has forgotten the actor since its death.
        on_recorded = self._guarded(route, lambda _: route.on_end_recorded(incarnation))
        self._gcs.wait_restarts(route.id, incarnation, on_recorded)

    def _on_created(self, route: ActorRoute, created: Value) -> None:
        if created.failure in _NEVER_CREATED:
            route.on_dead(created)
        self._await_state(route)

    def _await_state(self, route: ActorRoute) -> None:
        """Wait for the actor's next start or its death. Close the route if it is dead already."""
        if route.death:
            self._close(route)
            return
        on_state = self._guarded(route, partial(self._on_state, route))
        wait = self._gcs.wait_actor(route.id, route.incarnation, on_state)
        route.used = True
        self._close_if_idle(route, wait)

    def _close_if_idle(self, route: ActorRoute, wait: Cancellable) -> None:
        """Close a route that has had no call since the last check, or else check again later."""
        if route.used or route.has_calls:
            route.used = False
            timer = self._loop.later(_IDLE_ROUTE_S, self._close_if_idle, route, wait)
            self._idle_timers[route] = timer
        else:
            del self._idle_timers[route]
            wait.cancel()
            self._close(route)

    def _on_state(self, route: ActorRoute, answer: Answer | Refused) -> None:
        self._idle_timers.pop(route).cancel()
        if isinstance(answer, Refused):
            route.on_dead(failed(Failure.ACTOR_DIED, f"the actor is gone: {answer}"))
            self._close(route)
        elif route.node and route.has_calls:
            self._await_last_results(route, answer.actor)
        else:
            self._apply_state(route, answer.actor)

    def _await_last_results(self, route: ActorRoute, answer: ActorAnswer) -> None:
        """Apply a state once all that the actor's host has sent is handled, or after a timeout.

        The GCS's word of an incarnation's end can overtake that host's last results.
        """
        applied = False

        def apply(_: p.Ack | None) -> None:
            nonlocal applied
            if not applied:
                applied = True
                timer.cancel()
                self._apply_state(route, answer)

        timer = self._loop.later(_LAST_RESULTS_TIMEOUT_S, self._guarded(route, apply), None)
        self._peers.request(route.node, p.Ping(), self._guarded(route, apply))

    def _apply_state(self, route: ActorRoute, answer: ActorAnswer) -> None:
        if answer.actor.state == ActorState.DEAD:
            self._fail_route(route, answer, partial(self._close, route))
            return
        if not route.death:
            self._unlist(route)
            node = self._last_found[route] = p.node_ref(answer.actor.node_id, answer.node_address)
            self._routes_to[node][route] = None
            route.on_alive(
                "" if self._peers.death_of(node) else node,
                answer.incarnation,
                answer.actor.preemptions,
            )
        self._await_state(route)

    def _fail_route(self, route: ActorRoute, answer: ActorAnswer, then: Callable[[], None]) -> None:
        """Fail the calls to a dead actor, once it is known whether it was withdrawn."""
        actor, kind = answer.actor, _DEATHS.get(answer.failure, Failure.ACTOR_DIED)
        fate = (
            "cannot run" if kind in (Failure.ACTOR_REFUSED, Failure.ENVIRONMENT_FAILED) else "died"
        )
        death = failed(kind, f"the actor {actor.class_name} {fate}: {actor.detail}")

        def fail(withdrawal: Value | None) -> None:
            try:
                route.on_dead(withdrawal or death)
            finally:
                then()

        demand_ids = [route.id, route.group_id]
        self._withdrawals.find_failure(route.job, demand_ids, self._guarded(route, fail))

    def _guarded(self, route: ActorRoute, step: Callable[[T], None]) -> Callable[[T], None]:
        return guarded(step, partial(self._on_fault, route))

    def _on_fault(self, route: ActorRoute, error: Exception) -> None:
        """Close a route whose step has raised, and fail its calls. A later call opens another."""
        route.node, route.death = "", fault(Failure.REFUSED, error)
        self._close(route)
        # The step may have taken calls off the route's own queues.
        for pending in self._tasks.unfinished():
            if pending.queue is route:
                self._tasks.fail(pending, route.death)

    def _close(self, route: ActorRoute) -> None:
        # After a fault it is closed already, and its actor may have a new route.
        if self._routes.get(route.actor) is route:
            del self._routes[route.actor], self._tasks.queues[route.id]
        self._unlist(route)

    def _unlist(self, route: ActorRoute) -> None:
        node = self._last_found.pop(route, "")
        self._routes_to[node].pop(route, None)
        if not self._routes_to[node]:
            del self._routes_to[node]
