"""Follows the master that Redis Sentinel names, for a `RedisConnection`.

redis-py's own support asks Sentinel only when it opens a connection. But an old master can stay
writable for seconds after a failover, or be frozen, so here every sentinel is polled all the time.
Also, a replica is promoted a second before Sentinel says so, and what is written to the old master
meanwhile is lost. So commands wait from the moment that a failover is announced.
"""

import asyncio
import contextlib
from time import monotonic
from typing import NamedTuple, NoReturn

import structlog

from roost.store.redis_client import RedisClient
from roost.store.redis_url import Endpoint, RedisUrl
from roost.system.concurrency import wait_for_event
from roost.system.errors import ClusterError, Unavailable

_POLL_INTERVAL_S = 0.25
_ANSWER_TIMEOUT_S = 2.0
# In the first round of polls, how long the other sentinels have to answer once one has. That one
# may be out of date.
_OTHER_ANSWERS_TIMEOUT_S = 0.25
# A failover that takes longer may never end, so commands go to the old master again.
_FAILOVER_TIMEOUT_S = 4.0
_FAILOVER_POLL_S = 0.02

log = structlog.get_logger()


class _SentinelAnswer(NamedTuple):
    """What one sentinel says about the master."""

    # Sentinel's config-epoch, which rises with each failover.
    epoch: int
    master: Endpoint
    # True if a failover has begun, and `master` is still the old master.
    failing_over: bool


class Sentinels:
    """The sentinels of one master, and a client of the master that they name."""

    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        self._sentinels = [RedisClient(url, each, sentinel=True) for each in url.endpoints]
        self._answers: dict[RedisClient, _SentinelAnswer | ClusterError] = {}
        self._tasks: list[asyncio.Task[NoReturn]] = []
        self._first_round = asyncio.Event()
        self._epoch = -1
        self._failover_since_s: float | None = None
        self.master: RedisClient | None = None

    async def client(self) -> RedisClient:
        """Return a client of the master, waiting while a failover is under way.

        The first call starts the polling. While no sentinel answers, the last master stays in use.
        """
        if not self._tasks:
            for sentinel in self._sentinels:
                failover_announced = asyncio.Event()
                self._tasks += [
                    asyncio.create_task(self._poll(sentinel, failover_announced)),
                    asyncio.create_task(_listen_for_failovers(sentinel, failover_announced)),
                ]
        await self._first_round.wait()
        while self._failover_since_s and monotonic() < self._failover_since_s + _FAILOVER_TIMEOUT_S:
            await asyncio.sleep(_FAILOVER_POLL_S)
        if self.master:
            return self.master
        errors = list(self._answers.values())
        kind = Unavailable if any(isinstance(e, Unavailable) for e in errors) else ClusterError
        raise kind("; ".join(map(str, errors)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(each.close() for each in (*self._sentinels, self.master) if each))

    async def _poll(self, sentinel: RedisClient, failover_announced: asyncio.Event) -> NoReturn:
        """Ask one sentinel at intervals, or as soon as a failover is announced, for ever."""
        while True:
            try:
                self._answers[sentinel] = await self._ask(sentinel)
            except ClusterError as error:
                self._answers[sentinel] = error
            await self._choose_master()
            if len(self._answers) == len(self._sentinels):
                self._first_round.set()
            elif self.master and not self._first_round.is_set():
                asyncio.get_running_loop().call_later(
                    _OTHER_ANSWERS_TIMEOUT_S, self._first_round.set
                )
            await wait_for_event(failover_announced, _POLL_INTERVAL_S)

    async def _ask(self, sentinel: RedisClient) -> _SentinelAnswer:
        """Ask one sentinel where the master is, and whether a failover is under way."""
        name = self._url.master_name
        # MASTER gives the old address until a failover is complete, so it serves for the epoch
        # alone. It is asked first, so that an old address never comes with a new epoch.
        fields = await sentinel.command(("SENTINEL", "MASTER", name), _ANSWER_TIMEOUT_S)
        question = "SENTINEL", "GET-MASTER-ADDR-BY-NAME", name
        address = await sentinel.command(question, _ANSWER_TIMEOUT_S)
        with contextlib.suppress(ValueError, TypeError, KeyError):
            (host, port), known = address, dict(zip(fields[::2], fields[1::2], strict=True))
            unchanged = [known[b"ip"], known[b"port"]] == address
            failing_over = unchanged and b"failover_in_progress" in known[b"flags"]
            return _SentinelAnswer(
                int(known[b"config-epoch"]), Endpoint(host.decode(), int(port)), failing_over
            )
        raise Unavailable(f"Sentinel at {sentinel.endpoint} names no master {name}")

    async def _choose_master(self) -> None:
        """Switch to the master with the highest epoch. On a tie, keep the current one."""
        answers = [each for each in self._answers.values() if isinstance(each, _SentinelAnswer)]
        old = self.master
        if not answers:
            return
        latest = max(answers, key=lambda v: (v.epoch, bool(old and v.master == old.endpoint)))
        # A sentinel that missed a failover must not lead back to the old master. If every sentinel
        # gives a lower epoch, they were set up afresh, and are believed.
        if latest.epoch < self._epoch and len(answers) < len(self._sentinels):
            return
        self._epoch = latest.epoch
        if not any(answer.failing_over and answer.master == latest.master for answer in answers):
            self._failover_since_s = None
        elif self._failover_since_s is None:
            self._failover_since_s = monotonic()
        if old is None or old.endpoint != latest.master:
            self.master = RedisClient(self._url, latest.master)
            if old:
                # The command line does not configure structlog, which would write to stdout.
                if structlog.is_configured():
                    log.warning("Redis has a new master", address=str(latest.master))
                await old.close()


async def _listen_for_failovers(
    sentinel: RedisClient, failover_announced: asyncio.Event
) -> NoReturn:
    while True:
        await sentinel.listen("+try-failover", failover_announced.set)
        await asyncio.sleep(_ANSWER_TIMEOUT_S)
