"""The calls that the GCS answers only when something happens to an actor or a group.

Owners, callers' homes and the head use them to follow actors and groups, which are in no notice to
them.
"""

import asyncio
import functools

from roost.internal.calls_pb2 import Answer, Call, WaitActor
from roost.rpc.leader_client import LeaderClient


class GcsWaits:
    """Makes such calls. Those who wait for the same thing share one call.

    The GCS keeps a call even if its caller gives up, so separate ones would pile up there.
    """

    def __init__(self, leader: LeaderClient) -> None:
        self._leader = leader
        self._open: dict[tuple[str, int], asyncio.Future[Answer]] = {}

    def group(self, group_id: str) -> asyncio.Future[Answer]:
        """Wait until a group is placed or removed."""
        return self._shared((group_id, 0), Call(wait_group=group_id))

    def actor(self, actor_id: str, after_incarnation: int) -> asyncio.Future[Answer]:
        """Wait until an actor is dead, or alive in a later incarnation than `after_incarnation`."""
        wait = WaitActor(id=actor_id, after_incarnation=after_incarnation)
        return self._shared((actor_id, after_incarnation), Call(wait_actor=wait))

    def actor_restarts(self, actor_id: str, restarts: int) -> asyncio.Future[Answer]:
        """Wait until an actor is dead or has ended this many incarnations. With 0, do not wait."""
        wait = WaitActor(id=actor_id, after_incarnation=restarts, or_restarts=restarts)
        return self._leader.call(Call(wait_actor=wait))

    def actor_stop(self, actor_id: str, incarnation: int) -> asyncio.Future[Answer]:
        """Wait until an incarnation of an actor has ended, with or without a restart to follow."""
        wait = WaitActor(id=actor_id, after_incarnation=incarnation, or_restarts=incarnation)
        return self._shared((f"end of {actor_id}", incarnation), Call(wait_actor=wait))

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
    """Read a call's exception, so that asyncio does not log it as never retrieved.

    It is the done callback of calls that are refused only if their subject has ended.
    """
    if not answer.cancelled():
        answer.exception()
