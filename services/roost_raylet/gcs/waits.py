"""Calls that the GCS answers only when something happens to an actor or a group."""

import asyncio
import functools

from roost.internal.calls_pb2 import Answer, Call, WaitActor
from roost.rpc.leader_client import LeaderClient


class GcsWaits:
    """The GCS keeps such a call even if its caller gives up, so all who wait here share one."""

    def __init__(self, leader: LeaderClient) -> None:
        self._leader = leader
        self._open: dict[tuple[str, int], asyncio.Future[Answer]] = {}

    def group(self, group_id: str) -> asyncio.Future[Answer]:
        """Until it is placed or removed."""
        return self._shared((group_id, 0), Call(wait_group=group_id))

    def actor(self, actor_id: str, after_incarnation: int) -> asyncio.Future[Answer]:
        """Until it is dead, or alive in a later incarnation."""
        wait = WaitActor(id=actor_id, after_incarnation=after_incarnation)
        return self._shared((actor_id, after_incarnation), Call(wait_actor=wait))

    def actor_restarts(self, actor_id: str, restarts: int) -> asyncio.Future[Answer]:
        """Until it is dead, or has used this many restarts. With 0 it does not wait."""
        wait = WaitActor(id=actor_id, after_incarnation=restarts, or_restarts=restarts)
        return self._leader.call(Call(wait_actor=wait))

    def cancel_all(self) -> None:
        for answer in self._open.values():
            answer.cancel()

    def _shared(self, key: tuple[str, int], call: Call) -> asyncio.Future[Answer]:
        if key not in self._open:
            self._open[key] = self._leader.call(call)
            self._open[key].add_done_callback(functools.partial(self._close, key))
        return asyncio.shield(self._open[key])

    def _close(self, key: tuple[str, int], answer: asyncio.Future[Answer]) -> None:
        del self._open[key]
        ignore_refusal(answer)


def ignore_refusal(answer: asyncio.Future[Answer]) -> None:
    """For a call whose answer nobody may read. It is refused only if its subject has ended."""
    if not answer.cancelled():
        answer.exception()
