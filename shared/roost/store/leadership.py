"""Elects the GCS leader through keys in Redis, and lets other processes find it.

The leader renews a key that expires. Each new leader raises an epoch, which fences off the writes
of earlier ones. A reading of the cluster's clock is stored with each renewal. Once Redis is found
to have lost data, the key `needed` has the furthest position that anyone knows of, and only a
replica that has reached it can be elected.
"""

import time
from typing import Any, NamedTuple

from roost.store.cluster_store import WRITE_EVEN_IF_FULL, ClusterStore
from roost.store.outages import gcs_down, store_lost_data
from roost.store.positions import Position
from roost.system.clock import cluster_clock

LEADERSHIP_MS = 1500

# A leader that renewed its key this recently is alive, even if the key has gone.
_RECENT_RENEWAL_S = 0.6

# Defines a function for other scripts: whether a position is before the one that a key has.
IS_BEFORE_NEEDED = """
local function is_before_needed(position, key)
  local epoch, sequence = string.match(position, '(%d+) (%d+)')
  local least_epoch, least = string.match(redis.call('GET', key) or '0 0', '(%d+) (%d+)')
  if epoch ~= least_epoch then return tonumber(epoch) < tonumber(least_epoch) end
  return tonumber(sequence) < tonumber(least)
end
"""

# Takes the leader key if it is free, and returns the new epoch, or else 0. Redis expires keys by
# its wall clock. If that is set back, the key's time is cut down to the lifetime that the leader
# asked for. If it is set forward, a leader that has not resigned is given time to renew.
# An earlier release declared a loss without `needed`, and then nobody can be elected.
# KEYS: those of `_Keys`. ARGV: address, lifetime, a reading of the clock, 1 if renewed recently,
# the candidate's position, an epoch that the new one must exceed.
_TAKE_LEADERSHIP = f"""{IS_BEFORE_NEEDED}
local lifetime = redis.call('GET', KEYS[5])
if redis.call('PTTL', KEYS[1]) > tonumber(lifetime or ARGV[2]) then
  redis.call('PEXPIRE', KEYS[1], lifetime or ARGV[2])
end
if redis.call('EXISTS', KEYS[1]) == 1 or (lifetime and ARGV[4] == '1') then return 0 end
if is_before_needed(ARGV[5], KEYS[6]) then return 0 end
if redis.call('EXISTS', KEYS[3]) > redis.call('EXISTS', KEYS[6]) then return 0 end
if tonumber(redis.call('GET', KEYS[2]) or 0) < tonumber(ARGV[6]) then
  redis.call('SET', KEYS[2], ARGV[6])
end
redis.call('DEL', KEYS[3], KEYS[8])
local epoch = redis.call('INCR', KEYS[2])
redis.call('SET', KEYS[1], epoch .. ' ' .. ARGV[1], 'PX', ARGV[2])
redis.call('MSET', KEYS[4], ARGV[3], KEYS[5], ARGV[2])
return epoch
"""
# A leader whose key expired may carry on as long as nobody has raised the epoch since, and the
# log still reaches its last batch.
# KEYS: those of `_Keys`. ARGV: claim, epoch, lifetime, a reading of the clock, that batch or 0.
_RENEW = """
if redis.call('GET', KEYS[2]) ~= ARGV[2] then return 0 end
if ARGV[5] ~= '0' and not redis.call('XRANGE', KEYS[9], ARGV[5], '+', 'COUNT', 1)[1] then
  return 0
end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[3])
redis.call('MSET', KEYS[4], ARGV[4], KEYS[5], ARGV[3])
return 1
"""
_RESIGN = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1], KEYS[5]) end"
# Raises `needed`, and with it the epoch, to fence a leader that has not noticed or that heals from
# an older state. ARGV: the position, its epoch.
_REQUIRE = f"""{IS_BEFORE_NEEDED}
if redis.call('GET', KEYS[6]) == ARGV[1] or is_before_needed(ARGV[1], KEYS[6]) then return end
redis.call('SET', KEYS[6], ARGV[1])
if tonumber(redis.call('GET', KEYS[2]) or 0) < tonumber(ARGV[2]) then
  redis.call('SET', KEYS[2], ARGV[2])
end
redis.call('INCR', KEYS[2])
redis.call('DEL', KEYS[1], KEYS[5], KEYS[7])
"""
# Returns 1 if the loss stands: no replica leads or has offered to heal. ARGV: problem.
_DECLARE_LOST = """
if redis.call('EXISTS', KEYS[6]) == 0 or redis.call('EXISTS', KEYS[1], KEYS[7]) > 0 then
  return 0
end
redis.call('SET', KEYS[3], ARGV[1], 'NX')
return 1
"""


class _Keys(NamedTuple):
    """The keys that every script here takes, in order. Each field's name is its key in Redis."""

    leader: str
    epoch: str
    lost: str
    clock: str
    lifetime: str
    needed: str
    healer: str
    checked: str
    log: str


class Leadership(NamedTuple):
    """One GCS replica's term as leader."""

    epoch: int
    address: str

    @property
    def claim(self) -> str:
        """The value of the leader key."""
        return f"{self.epoch} {self.address}"


async def take_leadership(
    store: ClusterStore, address: str, position: Position | None = None, past_epoch: int = 0
) -> Leadership | None:
    """Try once to become the leader, with an epoch above `past_epoch`.

    Return None if another leads, or if Redis has lost data and `position` is not far enough.
    """
    await follow_clock(store)
    renewed_recently = time.monotonic() - cluster_clock.changed_s < _RECENT_RENEWAL_S
    epoch = await _run_script(
        store,
        _TAKE_LEADERSHIP,
        address,
        LEADERSHIP_MS,
        cluster_clock.reading(),
        int(renewed_recently),
        str(position or Position()),
        past_epoch,
    )
    return Leadership(epoch, address) if epoch else None


async def renew_leadership(
    store: ClusterStore, leadership: Leadership, lifetime_ms: int = LEADERSHIP_MS, stored: int = 0
) -> bool:
    """Extend the leader key's lifetime.

    Return False if the epoch has been raised since, or the log has lost the batch `stored`.
    """
    values = leadership.claim, leadership.epoch, lifetime_ms, cluster_clock.reading(), stored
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
    claim, lost, needed, reading = await store.redis.command(
        "MGET", keys.leader, keys.lost, keys.needed, keys.clock
    )
    if reading:
        cluster_clock.follow(reading.decode())
    # A leader that heals is not named yet, so nobody acts on the part of the log that is back.
    if claim is not None and not needed:
        return str(claim.decode().partition(" ")[2])
    if lost:
        raise store_lost_data(lost.decode())
    if needed:
        raise gcs_down("no GCS leads until one has stored again what Redis lost")
    # This writes nothing, but a Redis that is read-only or cannot save refuses it, and so says why.
    await store.redis.command("DEL", store.key("never-set"))
    raise gcs_down()


async def require_position(store: ClusterStore, position: Position) -> None:
    """Record that the log had reached a position, so that no GCS with less can lead."""
    await _run_script(store, _REQUIRE, str(position), position.epoch)


async def needed_position(store: ClusterStore) -> Position | None:
    """Return the furthest position that has been required, until Redis is healed."""
    needed = await store.redis.command("GET", _keys(store).needed)
    return Position.parse(needed) if needed else None


async def stored_epoch(store: ClusterStore) -> int:
    return int(await store.redis.command("GET", _keys(store).epoch) or 0)


async def declare_lost(store: ClusterStore, problem: str) -> bool:
    """Tell every process that no GCS has the needed position. Return False if one has.

    The record goes when such a GCS turns up, or when Redis is restored from its files.
    """
    return bool(await _run_script(store, _DECLARE_LOST, problem))


async def declared_loss(store: ClusterStore) -> str:
    """Return the problem that `declare_lost` was given, or "" if no loss was declared."""
    problem: bytes | None = await store.redis.command("GET", _keys(store).lost)
    return problem.decode() if problem else ""


async def _run_script(store: ClusterStore, script: str, *values: str | int) -> Any:
    """Run a script on the keys of `_Keys`. They have a fixed size, so Redis may be full."""
    script = f"{WRITE_EVEN_IF_FULL}\n{script}"
    return await store.redis.command("EVAL", script, len(_Keys._fields), *_keys(store), *values)


def _keys(store: ClusterStore) -> _Keys:
    return _Keys(*map(store.key, _Keys._fields))
