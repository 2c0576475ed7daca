"""Following the master that Redis Sentinel names.

redis-py's own support asks only when it opens a connection. An old master can stay writable for
seconds after a failover, or be frozen, so here every sentinel is asked all the time. And a
replica is promoted a second before Sentinel says so: what is written to the old master meanwhile is
lost, so commands wait from the moment that a failover is announced.
"""

import asyncio
import contextlib
from time import monotonic
from typing import NamedTuple, NoReturn

import structlog

from roost.store.redis_client import RedisClient
from roost.store.redis_url import Endpoint, RedisUrl
from roost.system.errors import ClusterError, Unavailable
from roost.system.service import wait_for_event

ASK_EVERY_S = 0.25
_ANSWER_TIMEOUT_S = 2.0
# At first: how long the others have to answer once one has, as that one may be out of date.
_SECOND_OPINION_S = 0.25
# A failover that takes longer may never end, so commands go to the old master again.
_FAILOVER_PATIENCE_S = 4.0
_LOOK_AGAIN_S = 0.02

log = structlog.get_logger()


class _View(NamedTuple):
    # Rises with each failover.
    epoch: int
    master: Endpoint
    # A failover has begun, and that master is the old one.
    leaving: bool


class Sentinels:
    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        self._sentinels = [RedisClient(url, each, sentinel=True) for each in url.endpoints]
        self._answers: dict[RedisClient, _View | ClusterError] = {}
        self._tasks: list[asyncio.Task[NoReturn]] = []
        self._first_round = asyncio.Event()
        self._epoch = -1
        self._leaving_since_s: float | None = None
        self.master: RedisClient | None = None

    async def client(self) -> RedisClient:
        """The last master that was named. It stays in use while no sentinel answers."""
        if not self._tasks:
            for sentinel in self._sentinels:
                news = asyncio.Event()
                jobs = self._follow(sentinel, news), _listen(sentinel, news)
                self._tasks += map(asyncio.create_task, jobs)
        await self._first_round.wait()
        while self._leaving_since_s and monotonic() < self._leaving_since_s + _FAILOVER_PATIENCE_S:
            await asyncio.sleep(_LOOK_AGAIN_S)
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

    async def _follow(self, sentinel: RedisClient, news: asyncio.Event) -> NoReturn:
        while True:
            try:
                self._answers[sentinel] = await self._ask(sentinel)
            except ClusterError as error:
                self._answers[sentinel] = error
            await self._move()
            if len(self._answers) == len(self._sentinels):
                self._first_round.set()
            elif self.master and not self._first_round.is_set():
                asyncio.get_running_loop().call_later(_SECOND_OPINION_S, self._first_round.set)
            await wait_for_event(news, ASK_EVERY_S)

    async def _ask(self, sentinel: RedisClient) -> _View:
        name = self._url.master_name
        # MASTER gives the old address until a failover is complete, so it serves for the epoch
        # alone. It is asked first, so that an old address never comes with a new epoch.
        fields = await sentinel.command(("SENTINEL", "MASTER", name), _ANSWER_TIMEOUT_S)
        question = "SENTINEL", "GET-MASTER-ADDR-BY-NAME", name
        address = await sentinel.command(question, _ANSWER_TIMEOUT_S)
        with contextlib.suppress(ValueError, TypeError, KeyError):
            (host, port), known = address, dict(zip(fields[::2], fields[1::2], strict=True))
            unchanged = [known[b"ip"], known[b"port"]] == address
            leaving = unchanged and b"failover_in_progress" in known[b"flags"]
            return _View(int(known[b"config-epoch"]), Endpoint(host.decode(), int(port)), leaving)
        raise Unavailable(f"Sentinel at {sentinel.endpoint} names no master {name}")

    async def _move(self) -> None:
        views = [each for each in self._answers.values() if isinstance(each, _View)]
        old = self.master
        if not views:
            return
        latest = max(views, key=lambda v: (v.epoch, bool(old and v.master == old.endpoint)))
        # One that missed a failover must not lead back. If all agree, they were set up afresh.
        if latest.epoch < self._epoch and len(views) < len(self._sentinels):
            return
        self._epoch = latest.epoch
        leaving = any(view.leaving and view.master == latest.master for view in views)
        self._leaving_since_s = (self._leaving_since_s or monotonic()) if leaving else None
        if old is None or old.endpoint != latest.master:
            self.master = RedisClient(self._url, latest.master)
            if old:
                # In a command it is not, and would write to stdout.
                if structlog.is_configured():
                    log.warning("Redis has a new master", address=str(latest.master))
                await old.close()


async def _listen(sentinel: RedisClient, news: asyncio.Event) -> NoReturn:
    while True:
        await sentinel.listen("+try-failover", news.set)
        await asyncio.sleep(_ANSWER_TIMEOUT_S)
