"""Writes each worker's output to a file on its node, for whoever is logged in there.

A file holds more of a flood than Redis is sent, and is written while Redis is away. It goes with
the raylet's folder. This runs in a thread, one call at a time.
"""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from roost.protocol.output_pieces import OutputPiece
from roost.store.output.logs import cut_mark
from roost_raylet.logs.buffer import ProcessLog

MAX_FILE_BYTES = 32 * 2**20
_START_BYTES = 2**20
_MAX_TOTAL_BYTES = 256 * 2**20
_MAX_FILES = 1000


@dataclass
class _FileSizes:
    """The size of a file, and how much output it stands for."""

    stored_bytes: int = 0
    written_bytes: int = 0


class LogFiles:
    """The files in one folder. Past the limits, the one that was written longest ago is deleted."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Path, _FileSizes] = {}

    def write(self, output: dict[ProcessLog, list[OutputPiece]]) -> None:
        """Append to each worker's file. What cannot be written, as on a full disk, is left out."""
        for log, pieces in output.items():
            path = self._folder / f"worker-{log.pid}.log"
            sizes = self._files[path] = self._files.pop(path, _FileSizes())
            sizes.written_bytes += sum(piece.written_bytes for piece in pieces)
            with contextlib.suppress(OSError):
                self._folder.mkdir(exist_ok=True)
                with path.open("ab") as file:
                    file.writelines(piece.data or cut_mark(piece.cut_bytes) for piece in pieces)
                    sizes.stored_bytes = file.tell()
                if sizes.stored_bytes > MAX_FILE_BYTES:
                    _cut_middle(path, sizes)
        total_bytes = sum(each.stored_bytes for each in self._files.values())
        while total_bytes > _MAX_TOTAL_BYTES or len(self._files) > _MAX_FILES:
            oldest = next(iter(self._files))
            total_bytes -= self._files.pop(oldest).stored_bytes
            with contextlib.suppress(OSError):
                oldest.unlink()


def _cut_middle(path: Path, sizes: _FileSizes) -> None:
    """Halve a file in place, so that `tail -f` goes on."""
    mark = f"\nroost: this file was cut here, once {sizes.written_bytes:,} bytes had been printed\n"
    with path.open("r+b") as file:
        file.seek(_START_BYTES - MAX_FILE_BYTES // 2, os.SEEK_END)
        end = file.read()
        file.seek(_START_BYTES)
        file.writelines([mark.encode(), end])
        sizes.stored_bytes = file.truncate()
