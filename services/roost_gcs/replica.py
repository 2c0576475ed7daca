"""One GCS's life: follow the log, lead when it can, and start over when it loses the lead."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import NoReturn

import structlog
from google.protobuf.message import DecodeError

from roost.bus.errors import ClusterError, Fenced, Unavailable
from roost.bus.home import Home
from roost.bus.presence import Leadership, resign, take_leadership
from roost.bus.service import pauses
from roost.bus.streams import Bus
from roost.core.errors import Refused
from roost.core.fold import apply_batch
from roost.core.spec import NO_FILE, ClusterSpec
from roost.core.state import State
from roost.internal import types_pb2
from roost_gcs.leader import NOT_LEADING, Leader

_TRY_TO_LEAD_MS = 100
_RESIGN_TIMEOUT_S = 1.0

log = structlog.get_logger()


def first_spec(home: Home) -> ClusterSpec:
    """What a new cluster starts with. A log that has a spec keeps its own."""
    try:
        return ClusterSpec.from_proto(types_pb2.ClusterSpec.FromString(home.spec_file.read_bytes()))
    except FileNotFoundError:
        return NO_FILE
    except (OSError, DecodeError) as error:
        raise ClusterError(f"cannot read {home.spec_file}: {error}") from None


class Replica:
    def __init__(
        self,
        bus: Bus,
        address: str,
        first_spec: ClusterSpec,
        set_leading: Callable[[bool], Awaitable[None]],
    ) -> None:
        self.address = address
        self._bus, self._first_spec, self._set_leading = bus, first_spec, set_leading
        self._leader: Leader | None = None
        # The last batch known to have been stored.
        self._stored = 0

    @property
    def leader(self) -> Leader:
        if self._leader is None:
            raise Refused("UNAVAILABLE", NOT_LEADING)
        return self._leader

    async def run(self) -> NoReturn:
        retry, last_problem = pauses(), ""
        while True:
            try:
                # A leader's state may be ahead of the log, so each round folds it afresh.
                state = State()
                leadership = await self._stand_by(state)
                retry, last_problem = pauses(), ""
                await self._lead(state, leadership)
            except (Fenced, Unavailable) as error:
                if str(error) != last_problem:
                    log.warning("not leading", cause=(last_problem := str(error)))
            await asyncio.sleep(next(retry))

    async def _stand_by(self, state: State) -> Leadership:
        await self._catch_up(state)
        if state.sequence < self._stored:
            raise Unavailable(
                f"Redis has lost data: its log ends at {state.sequence}, and had reached "
                f"{self._stored}. Restore it, or start again with `roost down` and `roost up`."
            )
        while (leadership := await take_leadership(self._bus, self.address)) is None:
            await self._catch_up(state, _TRY_TO_LEAD_MS)
        # The new epoch fences the old leader, so after this nobody else adds to the log.
        await self._catch_up(state)
        return leadership

    async def _catch_up(self, state: State, block_ms: int = 0) -> None:
        while batches := await self._bus.read_log(state.sequence, block_ms):
            for batch in batches:
                apply_batch(state, batch)
            self._stored, block_ms = max(self._stored, state.sequence), 0

    async def _lead(self, state: State, leadership: Leadership) -> None:
        log.info("leading", epoch=leadership.epoch, sequence=state.sequence, address=self.address)
        leader = self._leader = Leader(self._bus, state, leadership)
        try:
            await self._set_leading(True)
            await leader.run(self._first_spec)
        finally:
            self._leader, self._stored = None, leader.stored
            await self._set_leading(False)
            with contextlib.suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(_RESIGN_TIMEOUT_S):
                    await resign(self._bus, leadership)
