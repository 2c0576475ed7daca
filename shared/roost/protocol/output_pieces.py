"""Output that waits in a driver or a raylet to be stored, and how its middle is cut out."""

from collections import deque
from typing import NamedTuple

# What a piece costs beside its data, which bounds their number too.
_PIECE_BYTES = 64
# A piece is not split to fill less room than this.
_MIN_PART_BYTES = 1024


class OutputPiece(NamedTuple):
    """Some lines of one task, or a cut. The fields are as in `WorkerOutput.Piece`."""

    data: bytes
    stderr: bool = False
    source: str = ""
    task_id: str = ""
    call_name: str = ""
    cut_bytes: int = 0

    @property
    def weight_bytes(self) -> int:
        return len(self.data) + _PIECE_BYTES

    @property
    def written_bytes(self) -> int:
        return len(self.data) + self.cut_bytes

    def split_start(self, most_bytes: int) -> tuple["OutputPiece", "OutputPiece"]:
        """Return a start of at most this size, and the rest. A line is split only if it must be."""
        return self._split(self.data.rfind(b"\n", 0, most_bytes) + 1 or most_bytes)

    def split_end(self, most_bytes: int) -> tuple["OutputPiece", "OutputPiece"]:
        """Return the rest, and an end of about this size at most."""
        least = len(self.data) - most_bytes
        return self._split(self.data.find(b"\n", least - 1, -1) + 1 or least)

    def _split(self, index: int) -> tuple["OutputPiece", "OutputPiece"]:
        # These are the later bytes of a character in UTF-8.
        while index and self.data[index] & 0xC0 == 0x80:
            index -= 1
        return self._replace(data=self.data[:index]), self._replace(data=self.data[index:])


def start_and_end(pieces: list[OutputPiece], each_bytes: int) -> list[OutputPiece]:
    """Return so much of the start and of the end, with the size of the rest between them."""
    start: list[OutputPiece] = []
    end: deque[OutputPiece] = deque()
    middle, room_bytes = deque(pieces), each_bytes
    while middle and middle[0].weight_bytes <= room_bytes:
        start.append(middle.popleft())
        room_bytes -= start[-1].weight_bytes
    if middle and room_bytes >= _MIN_PART_BYTES:
        kept, middle[0] = middle[0].split_start(room_bytes - _PIECE_BYTES)
        start.append(kept)
    room_bytes = each_bytes
    while middle and middle[-1].weight_bytes <= room_bytes:
        end.appendleft(middle.pop())
        room_bytes -= end[0].weight_bytes
    if middle and room_bytes >= _MIN_PART_BYTES:
        middle[-1], kept = middle[-1].split_end(room_bytes - _PIECE_BYTES)
        end.appendleft(kept)
    return [*start, *_as_cuts(middle), *end]


def _as_cuts(pieces: deque[OutputPiece]) -> list[OutputPiece]:
    """Return the cuts that replace some pieces. The first and last task keep a count each."""
    if not pieces:
        return []
    ends = {"": OutputPiece(b"", source=pieces[0].source)}
    ends |= {piece.task_id: piece for piece in (pieces[0], pieces[-1])}
    sizes = dict.fromkeys((pieces[0].task_id, "", pieces[-1].task_id), 0)
    for piece in pieces:
        sizes[piece.task_id if piece.task_id in ends else ""] += piece.written_bytes
    return [
        ends[task_id]._replace(data=b"", stderr=True, cut_bytes=size)
        for task_id, size in sizes.items()
        if size
    ]
