"""Keeps what a link has yet to send. Messages become bytes only as fast as the reader takes them.

Until then a message shares its values and arguments with the object store, which counts them. So a
reader that has stopped costs no copy of them, and a value that is on disk stays there.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

import structlog

from roost import protocol as p
from roost.protocol.wire import pack, printable

_MAX_PACKED_BYTES = 2**20
# Each message may carry a small value, so a batch is a few megabytes at most.
_BATCH_MESSAGES = 32
# By type of message: how many bytes only that message keeps in memory.
_OWN_BYTES: dict[type, Callable[[Any], int]] = {
    p.Output: lambda output: len(output.source) + len(output.text) + 100,
    p.Done: lambda done: sum(len(value.data) for value in done.finished.values),
    p.Yielded: lambda item: len(item.value.data),
}

log = structlog.get_logger()


class Deferred:
    """A message that is made in a thread when its turn comes, since that reads from disk."""

    __slots__ = ("make",)

    def __init__(self, make: Callable[[], p.Message]) -> None:
        self.make = make


Outgoing = p.Message | Deferred


class SendQueue:
    """The unsent messages of one link. Its length is the bytes that it alone keeps in memory."""

    def __init__(self) -> None:
        # The bytes that are ready to be written.
        self.packed = bytearray()
        # Called when a thread has added to `packed`.
        self.on_packed: Callable[[], None] = lambda: None
        # The messages that have yet to be packed, with the bytes that each batch keeps in memory.
        self._batches: deque[tuple[list[Any], int]] = deque()
        self._batched_bytes = 0
        # True while a thread packs a batch. Later batches wait for it, and so stay in order.
        self._in_thread = False

    def __len__(self) -> int:
        return len(self.packed) + self._batched_bytes

    def __bool__(self) -> bool:
        return bool(self.packed or self._batches or self._in_thread)

    def add(self, messages: list[Outgoing]) -> None:
        """Queue messages, and pack them at once if there is space in `packed`."""
        for start in range(0, len(messages), _BATCH_MESSAGES):
            batch = messages[start : start + _BATCH_MESSAGES]
            if self._can_pack() and not self._batches:
                self._pack(batch)
            else:
                size_bytes = sum(_OWN_BYTES[type(m)](m) for m in batch if type(m) in _OWN_BYTES)
                self._batches.append((batch, size_bytes))
                self._batched_bytes += size_bytes

    def sent(self, size_bytes: int) -> None:
        """Drop that many bytes from the start of `packed`, and fill it up again."""
        del self.packed[:size_bytes]
        while self._batches and self._can_pack():
            batch, size_bytes = self._batches.popleft()
            self._batched_bytes -= size_bytes
            self._pack(batch)

    def clear(self) -> None:
        self.packed.clear()
        self._batches.clear()
        self._batched_bytes = 0

    def _can_pack(self) -> bool:
        return len(self.packed) < _MAX_PACKED_BYTES and not self._in_thread

    def _pack(self, batch: list[Any]) -> None:
        """Add a batch to `packed`, here if possible and otherwise in a thread."""
        try:
            self.packed += pack(batch)
        except Exception:
            # The batch has a Deferred, or a message that cannot be packed. Both are too rare to
            # check every batch for.
            self._in_thread = True
            loop = asyncio.get_running_loop()
            loop.run_in_executor(None, _pack_each, batch).add_done_callback(
                self._on_packed_in_thread
            )

    def _on_packed_in_thread(self, packing: asyncio.Future[bytes]) -> None:
        self._in_thread = False
        self.packed += packing.result()
        self.sent(0)
        self.on_packed()


def _pack_each(batch: list[Outgoing]) -> bytes:
    """Pack messages one by one, skipping any that fails. A Reply that fails becomes a Fault."""
    pieces = []
    for message in batch:
        try:
            pieces.append(pack([message.make() if isinstance(message, Deferred) else message]))
        except Exception as error:
            log.exception("cannot send a message", kind=type(message).__name__)
            if isinstance(message, p.Reply):
                detail = printable(f"the raylet could not send its answer: {error}")
                pieces.append(pack([p.Reply(message.number, p.Fault(detail))]))
    return b"".join(pieces)
