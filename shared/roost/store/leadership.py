"""Elects the GCS leader through keys in Redis, and lets other processes find it.

The leader renews a key that expires. Each new leader raises an epoch, which fences off the writes
of earlier ones. A reading of the cluster's clock is stored with each renewal, and a further key
stops all elections once Redis has lost data.
"""

import time
from typing import Any, NamedTuple

from roost.store.cluster_store import ClusterStore
from roost.store.outages import gcs_down, store_lost_data
from roost.system.clock import cluster_clock

LEADERSHIP_MS = 1500

# A leader that renewed its key this recently is alive, even if the key has gone.
_RECENT_RENEWAL_S = 0.6

# Takes the leader key if it is free, and returns the new epoch, or else 0. Redis expires keys by
# its wall clock. If that is set back, the key's time is cut down to the lifetime that the leader
# asked for. If it is set forward, a leader that has not resigned is given time to renew.
# KEYS: those of `_Keys`. ARGV: address, lifetime, a reading of the clock, 1 if renewed recently.
_TAKE_LEADERSHIP = """
local lifetime = redis.call('GET', KEYS[5])
if redis.call('PTTL', KEYS[1]) > tonumber(lifetime or ARGV[2]) then
  redis.call('PEXPIRE', KEYS[1], lifetime or ARGV[2])
end
if redis.call('EXISTS', KEYS[1], KEYS[3]) > 0 or (lifetime and ARGV[4] == '1') then return 0 end
local epoch = redis.call('INCR', KEYS[2])
redis.call('SET', KEYS[1], epoch .. ' ' .. ARGV[1], 'PX', ARGV[2])
redis.call('MSET', KEYS[4], ARGV[3], KEYS[5], ARGV[2])
return epoch
"""
# A leader whose key expired may carry on as long as nobody has raised the epoch since.
# KEYS: those of `_Keys`. ARGV: claim, epoch, lifetime, a reading of the clock.
_RENEW = """
if redis.call('GET', KEYS[2]) ~= ARGV[2] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[3])
redis.call('MSET', KEYS[4], ARGV[4], KEYS[5], ARGV[3])
return 1
"""
_RESIGN = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1], KEYS[5]) end"
# Marks the data as lost, and raises the epoch to fence a leader that has not noticed. ARGV:
# problem.
_DECLARE_LOST = """
if redis.call('SET', KEYS[3], ARGV[1], 'NX') then redis.call('INCR', KEYS[2]) end
redis.call('DEL', KEYS[1])
"""


class _Keys(NamedTuple):
    """The keys that every script here takes, in order. Each field's name is its key in Redis."""

    leader: str
    epoch: str
    lost: str
    clock: str
    lifetime: str


class Leadership(NamedTuple):
    """One GCS replica's term as leader."""

    epoch: int
    address: str

    @property
    def claim(self) -> str:
        """The value of the leader key."""
        return f"{self.epoch} {self.address}"


async def take_leadership(store: ClusterStore, address: str) -> Leadership | None:
    """Try once to become the leader. Return None if another leads or data was lost."""
    await follow_clock(store)
    renewed_recently = time.monotonic() - cluster_clock.changed_s < _RECENT_RENEWAL_S
    epoch = await _run_script(
        store,
        _TAKE_LEADERSHIP,
        address,
        LEADERSHIP_MS,
        cluster_clock.reading(),
        int(renewed_recently),
    )
    return Leadership(epoch, address) if epoch else None


async def renew_leadership(
    store: ClusterStore, leadership: Leadership, lifetime_ms: int = LEADERSHIP_MS
) -> bool:
    """Extend the leader key's lifetime. Return False if the epoch has been raised since."""
    values = leadership.claim, leadership.epoch, lifetime_ms, cluster_clock.reading()
    return bool(await _run_script(store, _RENEW, *values))


async def resign(store: ClusterStore, leadership: Leadership) -> None:
    """Delete the leader key if it is still this leader's, so that another can lead at once."""
    await _run_script(store, _RESIGN, leadership.claim)


async def follow_clock(store: ClusterStore) -> None:
    """Set this process's cluster clock by the reading that the leader last stored."""
    if reading := await store.redis.command("GET", _keys(store).clock):
        cluster_clock.follow(reading.decode())


async def leader_address(store: ClusterStore) -> str:
    """Return the leader's address, and follow its clock, which saves raylets a second poll.

    Raises `NoLeader` if there is none, or another `Outage` if the trouble is with Redis.
    """
    keys = _keys(store)
    claim, lost, reading = await store.redis.command("MGET", keys.leader, keys.lost, keys.clock)
    if reading:
        cluster_clock.follow(reading.decode())
    if claim is not None:
        return str(claim.decode().partition(" ")[2])
    if lost:
        raise store_lost_data(lost.decode())
    # This writes nothing, but a Redis that is full or read-only refuses it, and so says why.
    await store.redis.command("SET", store.key("never-set"), "", "XX")
    raise gcs_down()


async def declare_lost(store: ClusterStore, problem: str) -> None:
    """Record that Redis has lost data, so that no GCS leads on this data again.

    The record is itself in Redis, so restoring Redis from a backup removes it.
    """
    await _run_script(store, _DECLARE_LOST, problem)


async def declared_loss(store: ClusterStore) -> str:
    """Return the problem that `declare_lost` was given, or "" if no loss was declared."""
    problem: bytes | None = await store.redis.command("GET", _keys(store).lost)
    return problem.decode() if problem else ""


async def _run_script(store: ClusterStore, script: str, *values: str | int) -> Any:
    return await store.redis.command("EVAL", script, len(_Keys._fields), *_keys(store), *values)


def _keys(store: ClusterStore) -> _Keys:
    return _Keys(*map(store.key, _Keys._fields))
