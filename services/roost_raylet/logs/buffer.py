"""Holds output until it is written, and cuts the middle out of whatever is too much.

Each log keeps its start and its end, and the logs that wrote most lose first. So a worker never
waits for the disk or for Redis, and one that floods takes nothing from a quiet one.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from roost.protocol.output_pieces import OutputPiece, start_and_end

_MAX_BYTES = 32 * 2**20
# However many logs share an allowance, each keeps a few lines of its start and of its end.
_MIN_SHARE_BYTES = 4096


@dataclass(eq=False)
class ProcessLog:
    """The log of one worker, driver or raylet. The first four fields are as in `LogWrite`."""

    id: str
    owner: str
    subjects: tuple[str, ...]
    max_bytes: int
    # These three are as in `WorkerOutput`.
    pid: int = 0
    node_id: str = ""
    actor_id: str = ""
    write_numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))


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
                pieces = self._pieces[log] = start_and_end(self._pieces[log], share_bytes // 2)
                size = sum(piece.weight_bytes for piece in pieces)
                self._total_bytes += size - self._sizes[log]
                self._sizes[log] = size
            kept_bytes += self._sizes[log]
        return kept_bytes

    def take(self) -> dict[ProcessLog, list[OutputPiece]]:
        taken, self._pieces, self._total_bytes = self._pieces, {}, 0
        self._sizes.clear()
        return taken
