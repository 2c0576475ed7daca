"""Keeps the list of running services that the cluster's status shows, as a sorted set in Redis.

Each GCS replica, autoscaler and dashboard refreshes its own entry, which expires if it stops.
"""

import asyncio
import contextlib
import os
import re
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NoReturn

from roost.store.cluster_store import ClusterStore
from roost.system.errors import Unavailable
from roost.v1.status_pb2 import Service

GCS_ROLE = "gcs"

# This is less than the shortest roll call, so a list that Redis has lost is whole after the heal.
_ANNOUNCE_EVERY_S = 0.4
_WITHDRAW_TIMEOUT_S = 1.0
_ENTRY_LIFETIME_MS = 4000
_ENTRIES_PER_SERVICE = round(_ENTRY_LIFETIME_MS / 1000 / _ANNOUNCE_EVERY_S) + 1

# Lists the live entries or, given an entry, refreshes it. An entry's score is its expiry on Redis'
# own clock, as the services' clocks may differ. An entry that expires further ahead than its
# lifetime dates from before that clock was set back.
# KEYS: services. ARGV: lifetime, and the entry to refresh if any.
_LIST_OR_REFRESH = """
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
if not ARGV[2] then return redis.call('ZRANGEBYSCORE', KEYS[1], now, now + ARGV[1]) end
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
redis.call('ZREMRANGEBYSCORE', KEYS[1], now + ARGV[1] + 1, '+inf')
redis.call('ZADD', KEYS[1], now + ARGV[1], ARGV[2])
"""


async def announce(
    store: ClusterStore,
    role: str,
    address: str,
    url: str = "",
    lag_s: Callable[[], Awaitable[float | None]] | None = None,
) -> NoReturn:
    """Keep this process in the list of services until cancelled.

    A service that follows the log passes `lag_s`, which returns how far behind it is.
    """
    key = store.key("services")
    service = Service(
        role=role, address=address, url=url, pid=os.getpid(), hostname=socket.gethostname()
    )
    # A new lag makes a new entry, and the older ones stay until they expire.
    entries = deque([service.SerializeToString()], maxlen=_ENTRIES_PER_SERVICE)
    try:
        while True:
            with contextlib.suppress(Unavailable):
                entry = Service(lag_s=await lag_s() if lag_s else None)
                entry.MergeFrom(service)
                entries.append(entry.SerializeToString())
                await store.redis.command(
                    "EVAL", _LIST_OR_REFRESH, 1, key, _ENTRY_LIFETIME_MS, entries[-1]
                )
            await asyncio.sleep(_ANNOUNCE_EVERY_S)
    finally:
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_WITHDRAW_TIMEOUT_S):
                await store.redis.command("ZREM", key, *entries)


async def replica_addresses(store: ClusterStore) -> set[str]:
    """Return the addresses of the live GCS replicas."""
    return {each.address for each in await _live_entries(store) if each.role == GCS_ROLE}


async def _live_entries(store: ClusterStore) -> list[Service]:
    entries = await store.redis.command(
        "EVAL", _LIST_OR_REFRESH, 1, store.key("services"), _ENTRY_LIFETIME_MS
    )
    return [Service.FromString(entry) for entry in entries]


async def list_services(store: ClusterStore, leader: str) -> list[Service]:
    """Return Redis and the live services. `leader` is the GCS leader's address."""
    redis = Service(role="redis", address=store.redis.address)
    with contextlib.suppress(Unavailable):  # A managed Redis may forbid INFO.
        if pid := re.search(rb"process_id:(\d+)", await store.redis.command("INFO", "server")):
            redis.pid = int(pid[1])
    # Entries come oldest first, so each process is left with its newest.
    newest = {}
    for service in await _live_entries(store):
        newest[service.role, service.address, service.hostname, service.pid] = service
    services = list(newest.values())
    for service in services:
        service.leader = service.role == GCS_ROLE and service.address == leader
        if service.leader:
            service.ClearField("lag_s")
    return [redis, *sorted(services, key=lambda s: (s.role != GCS_ROLE, not s.leader, s.address))]
