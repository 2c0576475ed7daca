"""Defines the frames that a GCS and its history readers exchange over pipes."""

import struct
from enum import IntEnum

# Each frame starts with its kind and the length of its body, which is a serialized message.
FRAME_HEADER = struct.Struct(">BI")


class FrameKind(IntEnum):
    """What a frame carries: a kind of question, or one of the replies or the end that follow it."""

    STATUS = 1
    WHY = 2
    HISTORY = 3
    EXPORT = 4
    REPLY = 5
    # The body is a `Refusal`, which is empty if the question was answered.
    END = 6
    TIMELINE = 7
    COST = 8


def frame(kind: FrameKind, body: bytes) -> bytes:
    return FRAME_HEADER.pack(kind, len(body)) + body
