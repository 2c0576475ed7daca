"""Which GCS leads: an expiring key, an epoch that fences the others, and the mark of lost data."""

from typing import NamedTuple

from roost.bus.outages import gcs_down, store_lost_data
from roost.bus.streams import Bus

LEADERSHIP_MS = 1500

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


class _Keys(NamedTuple):
    leader: str
    epoch: str
    lost: str


class Leadership(NamedTuple):
    epoch: int
    address: str

    @property
    def claim(self) -> str:
        """The value of the leader key."""
        return f"{self.epoch} {self.address}"


async def take_leadership(bus: Bus, address: str) -> Leadership | None:
    epoch = await bus.redis.command("EVAL", _TAKE, 3, *_keys(bus), address, LEADERSHIP_MS)
    return Leadership(epoch, address) if epoch else None


async def renew_leadership(
    bus: Bus, leadership: Leadership, lifetime_ms: int = LEADERSHIP_MS
) -> bool:
    keys = _keys(bus)
    values = leadership.claim, leadership.epoch, lifetime_ms
    return bool(await bus.redis.command("EVAL", _RENEW, 2, keys.leader, keys.epoch, *values))


async def resign(bus: Bus, leadership: Leadership) -> None:
    await bus.redis.command("EVAL", _RESIGN, 1, _keys(bus).leader, leadership.claim)


async def leader_address(bus: Bus) -> str:
    """Raises `NoLeader`, or another `Outage` if the trouble is with Redis."""
    keys = _keys(bus)
    claim, lost = await bus.redis.command("MGET", keys.leader, keys.lost)
    if claim is not None:
        return str(claim.decode().partition(" ")[2])
    if lost:
        raise store_lost_data(lost.decode())
    # This writes nothing, but a Redis that is full or read-only refuses it, and so says why.
    await bus.redis.command("SET", bus.key("never-set"), "", "XX")
    raise gcs_down()


async def declare_lost(bus: Bus, problem: str) -> None:
    """No GCS leads on this data again. Restoring Redis takes the mark away with it."""
    await bus.redis.command("EVAL", _LOSE, 3, *_keys(bus), problem)


async def declared_loss(bus: Bus) -> str:
    """The problem that `declare_lost` was given, or nothing."""
    problem: bytes | None = await bus.redis.command("GET", _keys(bus).lost)
    return problem.decode() if problem else ""


def _keys(bus: Bus) -> _Keys:
    return _Keys(*map(bus.key, _Keys._fields))
