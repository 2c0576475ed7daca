"""Publishes the controller's route table and deployment targets to their long polls."""

import asyncio
import contextlib
import uuid
from collections.abc import Hashable, Mapping
from typing import Any

# A poll ends after this long, so that one from a process that has gone does not stay for ever.
_POLL_TIMEOUT_S = 30.0
_ABSENT = ("absent", None)


class LongPollHost:
    """The latest value of each key, with a snapshot id that changes whenever the value does."""

    def __init__(self) -> None:
        # Snapshot ids are random, so an id from an earlier controller never matches a new value.
        self._snapshots: dict[Hashable, tuple[str, Any]] = {}
        self._changed = asyncio.Event()

    def publish(self, values: Mapping[Any, Any]) -> None:
        """Replace all values, and wake the polls. A key that is left out has the value None."""
        snapshots = {}
        for key, value in values.items():
            known = self._snapshots.get(key)
            snapshots[key] = known if known and known[1] == value else (uuid.uuid4().hex, value)
        if snapshots != self._snapshots:
            self._snapshots = snapshots
            self._changed.set()
            self._changed = asyncio.Event()

    async def watch(self, key: Hashable, snapshot_id: str) -> tuple[str, Any] | None:
        """Return the key's id and value once the id is not `snapshot_id`, or None on a timeout."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_TIMEOUT_S):
                while (found := self._snapshots.get(key, _ABSENT))[0] == snapshot_id:
                    await self._changed.wait()
                return found
        return None
