"""Tells a process of each change in the state of the actors that it has asked about."""

import asyncio
from collections.abc import Callable
from functools import partial

from roost import protocol as p
from roost.core.model.errors import RefusalCode, Refused
from roost.core.model.states import ActorState
from roost.v1.status_pb2 import Actor
from roost_raylet.background import Background, called_back
from roost_raylet.gcs.waits import GcsWaits
from roost_raylet.objects.table import ObjectTable

_RETRY_S = 1.0


class ActorWatches:
    """The watches of one process. Each ends with its actor, its process, or the last handle there.

    `send` takes a message for the process, and `is_held` says whether it has a handle to an actor.
    """

    def __init__(
        self,
        waits: GcsWaits,
        objects: ObjectTable,
        background: Background,
        send: Callable[[p.Message], None],
        is_held: Callable[[p.ObjectId], bool],
    ) -> None:
        self._waits = waits
        self._objects = objects
        self._background = background
        self._send = send
        self._is_held = is_held
        self._watches: dict[p.ObjectId, asyncio.Task[None]] = {}

    async def start(self, actor: p.ObjectId) -> p.Ack:
        """Send an actor's present state, and from then on each change."""
        # A handle can be ahead of the GCS. Its object has a value once the GCS knows the actor.
        await called_back(partial(self._objects.when_loaded, actor))
        state = await self._next_state(actor, None)
        if self._is_held(actor):
            self._send(p.ActorChanged(actor, state.state, state.restarts, state.preemptions))
            if earlier := self._watches.get(actor):
                earlier.cancel()
            self._watches[actor] = self._background.spawn(self._follow(actor, state))
        return p.Ack()

    def stop(self) -> None:
        while self._watches:
            self._watches.popitem()[1].cancel()

    async def _follow(self, actor: p.ObjectId, state: Actor) -> None:
        while state.state != ActorState.DEAD and self._is_held(actor):
            state = await self._next_state(actor, state)
            self._send(p.ActorChanged(actor, state.state, state.restarts, state.preemptions))
        del self._watches[actor]

    async def _next_state(self, actor: p.ObjectId, last: Actor | None) -> Actor:
        """Return an actor's state once it differs from the last, or at once if there is none."""
        actor_id = p.hex_of(actor)
        while True:
            if last is None:
                answer = self._waits.actor_restarts(actor_id, 0)
            elif last.state == ActorState.ALIVE:
                answer = self._waits.actor_stop(actor_id, last.restarts + last.preemptions + 1)
            else:
                answer = self._waits.actor(actor_id, last.restarts + last.preemptions)
            try:
                return (await answer).actor.actor
            except Refused as refusal:
                # The GCS never took the actor, or has forgotten it since its death.
                if refusal.code == RefusalCode.NOT_FOUND:
                    return Actor(state=ActorState.DEAD)
            # This node has too many calls open.
            await asyncio.sleep(_RETRY_S)
