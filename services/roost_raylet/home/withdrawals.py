"""Remembers why a job's home withdrew an actor or a group under `fail_impossible`.

The GCS knows only that it was killed or removed. Callers on any node ask the job's home, so that
each of them raises the same typed error.
"""

from collections.abc import Callable, Iterable

from msgspec import msgpack

from roost import protocol as p
from roost.protocol import Failure, Reason, Value
from roost_raylet.ports import Network

_MAX_KEPT = 100_000


class Withdrawals:
    """The latest withdrawals of this home, and the way to ask another home for its own."""

    def __init__(self, peers: Network) -> None:
        self._peers = peers
        self._reasons: dict[str, Reason] = {}

    def record(self, demand_id: str, reason: Reason) -> None:
        self._reasons[demand_id] = reason
        if len(self._reasons) > _MAX_KEPT:
            del self._reasons[next(iter(self._reasons))]

    def find_failure(
        self, job: p.JobInfo, demand_ids: Iterable[str], then: Callable[[Value | None], None]
    ) -> None:
        """Give `then` the error for the first of these demands that was withdrawn, or None."""

        def on_answer(answer: p.Withdrawal | None) -> None:
            then(impossible(answer.reason) if answer and answer.reason else None)

        if job.options.fail_impossible and job.home:
            self._peers.request(job.home, p.FindWithdrawal(tuple(demand_ids)), on_answer)
        else:
            then(None)

    def find(self, question: p.FindWithdrawal, reply: Callable[[p.Withdrawal], None]) -> None:
        known = (self._reasons[key] for key in question.demands if key in self._reasons)
        reply(p.Withdrawal(next(known, None)))


def impossible(reason: Reason) -> Value:
    """Return the failure of work that can never run."""
    return Value(msgpack.encode(reason), failure=Failure.IMPOSSIBLE)
