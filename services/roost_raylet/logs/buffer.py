"""Holds output until it is written, and cuts the middle out of whatever is too much.

Each log keeps its start and its end, and the logs that wrote most lose first. So a worker never
waits for the disk or for Redis, and one that floods takes nothing from a quiet one.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

_MAX_BYTES = 32 * 2**20
# What a piece costs beside its data, which bounds their number too.
_PIECE_BYTES = 64
# However many logs share an allowance, each keeps a few lines of its start and of its end.
_MIN_SHARE_BYTES = 4096


@dataclass(eq=False)
class ProcessLog:
    """The log of one worker or raylet. The first four fields are as in `LogWrite`."""

    id: str
    owner: str
    subjects: tuple[str, ...]
    max_bytes: int
    # These three are as in `WorkerOutput`.
    pid: int = 0
    node_id: str = ""
    actor_id: str = ""
    write_numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))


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


class OutputBuffer:
    """The output of all of a node's logs that has yet to be written to one place."""

    def __init__(self) -> None:
        self._pieces: dict[ProcessLog, list[OutputPiece]] = {}
        self._sizes = Counter[ProcessLog]()
        self._total_bytes = 0

    def __iter__(self) -> Iterator[ProcessLog]:
        return iter(self._pieces)

    def add(self, log: ProcessLog, piece: OutputPiece) -> None:
        self._pieces.setdefault(log, []).append(piece)
        self._sizes[log] += piece.weight_bytes
        self._total_bytes += piece.weight_bytes
        if self._total_bytes > max(_MAX_BYTES, 4 * _MIN_SHARE_BYTES * len(self._pieces)):
            self.shorten(self, _MAX_BYTES // 2)

    def shorten(self, logs: Iterable[ProcessLog], allowed_bytes: int) -> int:
        """Cut these logs down to an allowance that they share, and return how much is left."""
        smallest_first, kept_bytes = sorted(logs, key=self._sizes.__getitem__), 0
        for index, log in enumerate(smallest_first):
            even_bytes = (allowed_bytes - kept_bytes) // (len(smallest_first) - index)
            if self._sizes[log] > (share_bytes := max(even_bytes, _MIN_SHARE_BYTES)):
                pieces = self._pieces[log] = _start_and_end(self._pieces[log], share_bytes // 2)
                size = sum(piece.weight_bytes for piece in pieces)
                self._total_bytes += size - self._sizes[log]
                self._sizes[log] = size
            kept_bytes += self._sizes[log]
        return kept_bytes

    def take(self) -> dict[ProcessLog, list[OutputPiece]]:
        taken, self._pieces, self._total_bytes = self._pieces, {}, 0
        self._sizes.clear()
        return taken


def _start_and_end(pieces: list[OutputPiece], each_bytes: int) -> list[OutputPiece]:
    """Return so much of the start and of the end, with the size of the rest between them."""
    start: list[OutputPiece] = []
    end: deque[OutputPiece] = deque()
    middle, room_bytes = deque(pieces), each_bytes
    while middle and middle[0].weight_bytes <= room_bytes:
        start.append(middle.popleft())
        room_bytes -= start[-1].weight_bytes
    if middle and room_bytes >= _MIN_SHARE_BYTES // 4:
        kept, middle[0] = middle[0].split_start(room_bytes - _PIECE_BYTES)
        start.append(kept)
    room_bytes = each_bytes
    while middle and middle[-1].weight_bytes <= room_bytes:
        end.appendleft(middle.pop())
        room_bytes -= end[0].weight_bytes
    if middle and room_bytes >= _MIN_SHARE_BYTES // 4:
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
