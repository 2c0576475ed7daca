"""Who is there: the GCS leader's expiring key, and the list of running services."""

import asyncio
import contextlib
import os
import re
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple, NoReturn

from roost.bus.errors import Unavailable
from roost.bus.streams import Bus
from roost.v1.status_pb2 import Service

LEADERSHIP_MS = 1500
NO_LEADER = "no GCS leads the cluster"
_ANNOUNCE_S = 1.0
_FORGET_AFTER_MS = 4000
_ENTRIES_PER_SERVICE = round(_FORGET_AFTER_MS / 1000 / _ANNOUNCE_S) + 1

# KEYS: leader, epoch, lost. ARGV: address, lifetime.
_TAKE = """
if redis.call('EXISTS', KEYS[1], KEYS[3]) > 0 then return 0 end
local epoch = redis.call('INCR', KEYS[2])
redis.call('SET', KEYS[1], epoch .. ' ' .. ARGV[1], 'PX', ARGV[2])
return epoch
"""
# A leader whose key expired may carry on as long as nobody has raised the epoch since.
# KEYS: leader, epoch. ARGV: claim, epoch, lifetime.
_RENEW = """
if redis.call('GET', KEYS[2]) ~= ARGV[2] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[3])
return 1
"""
_RESIGN = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"
# Raising the epoch fences a leader that does not know. KEYS: leader, epoch, lost. ARGV: problem.
_LOSE = """
if redis.call('SET', KEYS[3], ARGV[1], 'NX') then redis.call('INCR', KEYS[2]) end
redis.call('DEL', KEYS[1])
"""
# Entries are scored by Redis' own clock, as the services' clocks may differ.
# KEYS: services. ARGV: lifetime, and the entry to refresh if any.
_SERVICES = """
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
if not ARGV[2] then return redis.call('ZRANGEBYSCORE', KEYS[1], now, '+inf') end
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
redis.call('ZADD', KEYS[1], now + ARGV[1], ARGV[2])
"""


class NoLeader(Unavailable):
    """Redis is well, so the next GCS may lead at any moment."""


class Leadership(NamedTuple):
    epoch: int
    address: str

    @property
    def claim(self) -> str:
        """The value of the leader key."""
        return f"{self.epoch} {self.address}"


async def take_leadership(bus: Bus, address: str) -> Leadership | None:
    keys = bus.key("leader"), bus.key("epoch"), bus.key("lost")
    epoch = await bus.redis.command("EVAL", _TAKE, 3, *keys, address, LEADERSHIP_MS)
    return Leadership(epoch, address) if epoch else None


async def renew_leadership(bus: Bus, leadership: Leadership) -> bool:
    keys = bus.key("leader"), bus.key("epoch")
    values = leadership.claim, leadership.epoch, LEADERSHIP_MS
    return bool(await bus.redis.command("EVAL", _RENEW, 2, *keys, *values))


async def resign(bus: Bus, leadership: Leadership) -> None:
    await bus.redis.command("EVAL", _RESIGN, 1, bus.key("leader"), leadership.claim)


async def leader_address(bus: Bus) -> str:
    """Raises `NoLeader`, or another `Unavailable` if the trouble is with Redis."""
    claim, lost = await bus.redis.command("MGET", bus.key("leader"), bus.key("lost"))
    if claim is not None:
        return str(claim.decode().partition(" ")[2])
    if lost:
        raise Unavailable(lost.decode())
    # This writes nothing, but a Redis that is full or read-only refuses it, and so says why.
    await bus.redis.command("SET", bus.key("never-set"), "", "XX")
    raise NoLeader(NO_LEADER)


async def declare_lost(bus: Bus, problem: str) -> None:
    """No GCS leads on this data again. Restoring Redis takes the mark away with it."""
    keys = bus.key("leader"), bus.key("epoch"), bus.key("lost")
    await bus.redis.command("EVAL", _LOSE, 3, *keys, problem)


async def announce(
    bus: Bus,
    role: str,
    address: str,
    url: str = "",
    lag_s: Callable[[], Awaitable[float | None]] | None = None,
) -> NoReturn:
    """Keep this process in the list of services until cancelled. A follower gives its lag."""
    key = bus.key("services")
    service = Service(
        role=role, address=address, url=url, pid=os.getpid(), hostname=socket.gethostname()
    )
    # A new lag makes a new entry, and the older ones stay until they expire.
    entries = deque([service.SerializeToString()], maxlen=_ENTRIES_PER_SERVICE)
    try:
        while True:
            with contextlib.suppress(Unavailable):
                news = Service(lag_s=await lag_s() if lag_s else None)
                news.MergeFrom(service)
                entries.append(news.SerializeToString())
                await bus.redis.command("EVAL", _SERVICES, 1, key, _FORGET_AFTER_MS, entries[-1])
            await asyncio.sleep(_ANNOUNCE_S)
    finally:
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_ANNOUNCE_S):
                await bus.redis.command("ZREM", key, *entries)


async def list_services(bus: Bus, leader: str) -> list[Service]:
    redis = Service(role="redis", address=bus.redis.place)
    with contextlib.suppress(Unavailable):  # A managed Redis may forbid INFO.
        if pid := re.search(rb"process_id:(\d+)", await bus.redis.command("INFO", "server")):
            redis.pid = int(pid[1])
    entries = await bus.redis.command("EVAL", _SERVICES, 1, bus.key("services"), _FORGET_AFTER_MS)
    oldest_first = map(Service.FromString, entries)
    services = list({(s.role, s.address, s.hostname, s.pid): s for s in oldest_first}.values())
    for service in services:
        service.leader = service.role == "gcs" and service.address == leader
        if service.leader:
            service.ClearField("lag_s")
    return [redis, *sorted(services, key=lambda s: (s.role != "gcs", not s.leader, s.address))]
