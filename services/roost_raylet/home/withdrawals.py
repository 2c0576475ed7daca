"""Remembers why a job's home withdrew an actor or a group under `fail_impossible`.

The GCS knows only that it was killed or removed. Callers on any node ask the job's home, so that
each of them raises the same typed error.
"""

import contextlib
from collections.abc import Iterable

from msgspec import msgpack

from roost import protocol as p
from roost.protocol import Failure, Reason, Value
from roost_raylet.links.peers import NodeGone, Peers

_MAX_KEPT = 100_000


class Withdrawals:
    """The latest withdrawals of this home, and the way to ask another home for its own."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._reasons: dict[str, Reason] = {}

    def record(self, demand_id: str, reason: Reason) -> None:
        self._reasons[demand_id] = reason
        if len(self._reasons) > _MAX_KEPT:
            del self._reasons[next(iter(self._reasons))]

    async def failure(self, job: p.JobInfo, demand_ids: Iterable[str]) -> Value | None:
        """Return the error for the first of these demands that was withdrawn, if any was."""
        if job.options.fail_impossible and job.home:
            with contextlib.suppress(NodeGone):
                answer = await self._peers.ask(job.home, p.FindWithdrawal(tuple(demand_ids)))
                return impossible(answer.reason) if answer.reason else None
        return None

    async def find(self, question: p.FindWithdrawal) -> p.Withdrawal:
        known = (self._reasons[key] for key in question.demands if key in self._reasons)
        return p.Withdrawal(next(known, None))


def impossible(reason: Reason) -> Value:
    """Return the failure of work that can never run."""
    return Value(msgpack.encode(reason), failure=Failure.IMPOSSIBLE)
