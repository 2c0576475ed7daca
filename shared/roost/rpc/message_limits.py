"""Keeps gRPC messages within the size limit, by batching small ones and refusing large ones."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from google.protobuf.message import Message

MAX_MESSAGE_BYTES = 64 * 2**20
BATCH_BYTES = 2**20
MESSAGE_LIMIT_TEXT = f"a message is at most {MAX_MESSAGE_BYTES // 2**20} MiB"
# The most that a batch and a call's number add to the size of a message.
_ENVELOPE_BYTES = 64

M = TypeVar("M", bound=Message)


def in_batches(messages: Iterable[M]) -> Iterator[list[M]]:
    """Split messages into batches of at most `BATCH_BYTES`, keeping their order.

    A larger message goes alone, so no batch passes gRPC's limit unless one message does.
    """
    batch: list[M] = []
    batch_bytes = 0
    for message in messages:
        size_bytes = message.ByteSize()
        if batch and batch_bytes + size_bytes > BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(message)
        batch_bytes += size_bytes
    if batch:
        yield batch


def size_problem(what: str, message: Message) -> str:
    """Return why a message is too large to send in a batch, or "" if it is not."""
    if (size_bytes := message.ByteSize()) <= MAX_MESSAGE_BYTES - _ENVELOPE_BYTES:
        return ""
    return f"the {what} is {size_bytes:,} bytes, and {MESSAGE_LIMIT_TEXT}"
