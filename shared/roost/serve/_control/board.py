"""The values that routers and the proxy follow, by long polls."""

import asyncio
import contextlib
import uuid
from collections.abc import Hashable, Mapping
from typing import Any

# So that the poll of a process that has gone does not stay for ever.
_POLL_S = 30.0
_ABSENT = ("absent", None)


class Board:
    def __init__(self) -> None:
        # A stamp is never used twice, not even by another controller.
        self._stamped: dict[Hashable, tuple[str, Any]] = {}
        self._changed = asyncio.Event()

    def publish(self, values: Mapping[Any, Any]) -> None:
        """All of them: a key that is left out has the value None."""
        stamped = {
            key: known
            if (known := self._stamped.get(key)) and known[1] == value
            else (uuid.uuid4().hex, value)
            for key, value in values.items()
        }
        if stamped != self._stamped:
            self._stamped = stamped
            self._changed.set()
            self._changed = asyncio.Event()

    async def watch(self, key: Hashable, stamp: str) -> tuple[str, Any] | None:
        """The stamp and the value once the stamp is another, or None if it stays the same."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_S):
                while (found := self._stamped.get(key, _ABSENT))[0] == stamp:
                    await self._changed.wait()
                return found
        return None
