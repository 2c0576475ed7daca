"""Defines the frames that a GCS and its history readers exchange over pipes."""

import struct
from enum import IntEnum

# A kind, and the length of what follows.
FRAME_HEADER = struct.Struct(">BI")


class FrameKind(IntEnum):
    """Of frame. Each question gets replies and then an end."""

    STATUS = 1
    WHY = 2
    HISTORY = 3
    EXPORT = 4
    REPLY = 5
    # Empty, or a refusal.
    END = 6
    TIMELINE = 7


def frame(kind: FrameKind, body: bytes) -> bytes:
    return FRAME_HEADER.pack(kind, len(body)) + body
