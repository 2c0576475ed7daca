"""Makes calls to the GCS for the state machines, which take each answer through a callback."""

import asyncio

from roost.core.model.errors import Refused
from roost.internal.calls_pb2 import Answer, Call
from roost.rpc.leader_client import LeaderClient
from roost_raylet.background import Background
from roost_raylet.gcs.waits import GcsWaits, ignore_refusal
from roost_raylet.ports import Cancellable, OnGcsAnswer


class _OpenCall:
    """A call whose answer goes to a callback, unless it is cancelled first."""

    def __init__(
        self, answer: asyncio.Future[Answer], then: OnGcsAnswer, background: Background
    ) -> None:
        self._answer = answer
        self._then: OnGcsAnswer | None = then
        self._background = background
        answer.add_done_callback(self._on_done)

    def cancel(self) -> None:
        # The future may be done already, with its callback due later in this turn.
        self._then = None
        self._answer.cancel()

    def _on_done(self, answer: asyncio.Future[Answer]) -> None:
        then, self._then = self._then, None
        if answer.cancelled():
            return
        outcome: Answer | Refused
        try:
            outcome = answer.result()
        except Refused as refusal:
            outcome = refusal
        if then:
            self._background.call(then, outcome)


class GcsCallbacks:
    """The Gcs port of a real node."""

    def __init__(self, leader: LeaderClient, waits: GcsWaits, background: Background) -> None:
        self._leader = leader
        self._waits = waits
        self._background = background

    def send(self, call: Call) -> None:
        self._leader.call(call).add_done_callback(ignore_refusal)

    def call(self, call: Call, then: OnGcsAnswer) -> Cancellable:
        return _OpenCall(self._leader.call(call), then, self._background)

    def wait_group(self, group_id: str, then: OnGcsAnswer) -> Cancellable:
        return _OpenCall(self._waits.group(group_id), then, self._background)

    def wait_actor(self, actor_id: str, after_incarnation: int, then: OnGcsAnswer) -> Cancellable:
        return _OpenCall(self._waits.actor(actor_id, after_incarnation), then, self._background)

    def wait_restarts(self, actor_id: str, restarts: int, then: OnGcsAnswer) -> Cancellable:
        return _OpenCall(self._waits.actor_restarts(actor_id, restarts), then, self._background)
