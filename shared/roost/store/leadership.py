"""Which GCS leads: an expiring key, an epoch that fences the others, and the mark of lost data."""

import time
from typing import Any, NamedTuple

from roost.store.outages import gcs_down, store_lost_data
from roost.store.streams import ClusterStore
from roost.system.clock import cluster_clock

LEADERSHIP_MS = 1500

# A leader that renewed its key this lately is alive, whatever has become of the key.
_LATELY_S = 0.6

# Redis expires keys by its wall clock. If that is set back, the key is cut down to the lifetime
# that the leader asked for. If it is set forward, one that has not resigned has time to renew.
# KEYS: those of `_Keys`. ARGV: address, lifetime, a reading of the clock, 1 if renewed lately.
_TAKE = """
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
# Raising the epoch fences a leader that does not know. ARGV: problem.
_LOSE = """
if redis.call('SET', KEYS[3], ARGV[1], 'NX') then redis.call('INCR', KEYS[2]) end
redis.call('DEL', KEYS[1])
"""


class _Keys(NamedTuple):
    leader: str
    epoch: str
    lost: str
    clock: str
    lifetime: str


class Leadership(NamedTuple):
    epoch: int
    address: str

    @property
    def claim(self) -> str:
        """The value of the leader key."""
        return f"{self.epoch} {self.address}"


async def take_leadership(store: ClusterStore, address: str) -> Leadership | None:
    await follow_clock(store)
    lately = time.monotonic() - cluster_clock.changed_s < _LATELY_S
    epoch = await _run(store, _TAKE, address, LEADERSHIP_MS, cluster_clock.reading(), int(lately))
    return Leadership(epoch, address) if epoch else None


async def renew_leadership(
    store: ClusterStore, leadership: Leadership, lifetime_ms: int = LEADERSHIP_MS
) -> bool:
    values = leadership.claim, leadership.epoch, lifetime_ms, cluster_clock.reading()
    return bool(await _run(store, _RENEW, *values))


async def resign(store: ClusterStore, leadership: Leadership) -> None:
    await _run(store, _RESIGN, leadership.claim)


async def follow_clock(store: ClusterStore) -> None:
    if reading := await store.redis.command("GET", _keys(store).clock):
        cluster_clock.follow(reading.decode())


async def leader_address(store: ClusterStore) -> str:
    """Raises `NoLeader`, or another `Outage` if the trouble is with Redis.

    It also follows the leader's clock, which spares every raylet a second poll.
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
    """No GCS leads on this data again. Restoring Redis takes the mark away with it."""
    await _run(store, _LOSE, problem)


async def declared_loss(store: ClusterStore) -> str:
    """The problem that `declare_lost` was given, or nothing."""
    problem: bytes | None = await store.redis.command("GET", _keys(store).lost)
    return problem.decode() if problem else ""


async def _run(store: ClusterStore, script: str, *values: str | int) -> Any:
    return await store.redis.command("EVAL", script, len(_Keys._fields), *_keys(store), *values)


def _keys(store: ClusterStore) -> _Keys:
    return _Keys(*map(store.key, _Keys._fields))
