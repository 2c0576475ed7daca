"""Compares how far a process has followed the log with what Redis has of it.

A sequence number alone does not name a batch: if Redis loses the log's end, a later leader may use
the number again. With its leader's epoch it does, and of two states the one with the later epoch is
the newer, however short its log. Everything here only reads.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, Self

from roost.internal.events_pb2 import Batch
from roost.store.connection import RedisConnection, StreamEntry
from roost.store.log_errors import Superseded

# Returns the log's last batch and the one with a given number, each as "" if there is none.
# KEYS: log. ARGV: the entry's id.
_LAST_AND_NUMBERED = """
local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
local numbered = redis.call('XRANGE', KEYS[1], ARGV[1], ARGV[1])[1]
return {last and last[2][2] or '', numbered and numbered[2][2] or ''}
"""


class Position(NamedTuple):
    """A batch's place in the cluster's history. A newer state has a greater one."""

    epoch: int = 0
    sequence: int = 0

    @classmethod
    def of(cls, stored_batch: bytes) -> Self:
        batch = Batch.FromString(stored_batch)
        return cls(batch.epoch, batch.sequence)

    @classmethod
    def parse(cls, text: bytes) -> Self:
        return cls(*map(int, text.split()))

    def __str__(self) -> str:
        return f"{self.epoch} {self.sequence}"


class Standing(Enum):
    """How a follower's position relates to the log in Redis."""

    # The log has that batch, or has trimmed it.
    ON_LOG = auto()
    # Redis has lost that batch, and has nothing newer.
    AHEAD = auto()
    # Redis has lost that batch, and a leader has gone on without it.
    SUPERSEDED = auto()


async def standing(
    redis: RedisConnection, log_key: str, position: Position, stored_batch: bytes = b""
) -> Standing:
    """Return a position's standing.

    With `stored_batch`, the log's batch must also have those bytes. That tells two logs apart which
    were each begun in an empty Redis, and so count their epochs alike.
    """
    if not position.sequence:
        return Standing.ON_LOG
    reply = await redis.command("EVAL", _LAST_AND_NUMBERED, 1, log_key, f"{position.sequence}-0")
    last, numbered = map(Position.of, reply)
    if numbered == position and stored_batch in (b"", reply[1]):
        return Standing.ON_LOG
    if last < position:
        return Standing.AHEAD
    is_trimmed = not numbered.sequence and last.sequence > position.sequence
    return Standing.ON_LOG if is_trimmed else Standing.SUPERSEDED


class Continuity:
    """Checks that each page of a stream of batches or of notices continues the one before.

    `key` gives a key's full name, and `position_of` reads the position from an entry's value. A
    position with no epoch is not checked.
    """

    def __init__(
        self,
        redis: RedisConnection,
        key: Callable[[str], str],
        position_of: Callable[[bytes], Position],
        position: Position,
    ) -> None:
        self._redis, self._key, self._position_of = redis, key, position_of
        self._position = position
        # The cluster's epoch when an empty page last found the position on the log.
        self._checked_epoch = 0

    async def accepts(self, page: list[StreamEntry]) -> bool:
        """True if the page is the next one, and False while Redis lacks what was read before it.

        Raises `Superseded`. An empty page is checked too, as a cursor that lies past the end of its
        stream reads nothing else.
        """
        epoch = self._position.epoch
        if not page:
            return not epoch or await self._is_on_log_while_idle()
        if epoch not in (0, self._position_of(page[0].value).epoch) and not await self._is_on_log():
            return False
        self._position = self._position_of(page[-1].value)
        return True

    async def _is_on_log_while_idle(self) -> bool:
        """Check once for each leader, as a check reads whole batches and every idle node asks."""
        epoch = int(await self._redis.command("GET", self._key("epoch")) or 0)
        if not epoch or epoch not in (self._position.epoch, self._checked_epoch):
            if not await self._is_on_log():
                return False
            self._checked_epoch = epoch
        return True

    async def _is_on_log(self) -> bool:
        found = await standing(self._redis, self._key("log"), self._position)
        if found is Standing.SUPERSEDED:
            raise Superseded(self._position.sequence)
        return found is Standing.ON_LOG
