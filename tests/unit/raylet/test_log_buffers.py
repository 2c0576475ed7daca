"""Tests what a node keeps of its workers' output while it waits, and in files."""

import random

import pytest

from roost.protocol.output_pieces import OutputPiece
from roost_raylet.logs.buffer import OutputBuffer, ProcessLog
from roost_raylet.logs.files import MAX_FILE_BYTES, LogFiles

MIB = 2**20


def log_of(pid):
    return ProcessLog(str(pid), "job", (), MIB, pid)


@pytest.mark.parametrize("seed", range(8))
def test_repeated_cuts_keep_both_ends_whole_characters_and_an_exact_count(seed):
    draw, buffer, log, written = random.Random(seed), OutputBuffer(), log_of(1), b""
    for number in range(200):
        line = f"{number} {'é' * draw.choice([0, 10, 300, 9000])}\n" * draw.choice([1, 1, 20])
        buffer.add(log, OutputPiece(line.encode(), task_id=str(number // 7)))
        written += line.encode()
        if number % 50 == 49:
            allowed_bytes = draw.choice([0, 30_000, 300_000])
            assert buffer.shorten([log], allowed_bytes) <= max(allowed_bytes, 4096) + 500
    pieces, offset = buffer.take()[log], 0
    for piece in pieces:
        assert piece.data.decode() == written[offset : offset + len(piece.data)].decode()
        offset += piece.written_bytes
    assert offset == len(written) and pieces[0].data and pieces[-1].data


def test_output_that_nobody_takes_stays_bounded_and_only_the_flood_is_cut():
    buffer, loud, quiet = OutputBuffer(), log_of(1), log_of(2)
    flood, line = OutputPiece(b"flood\n" * 10_000), OutputPiece(b"quiet\n")
    for _ in range(5000):
        buffer.add(loud, flood)
        buffer.add(quiet, line)
    taken = buffer.take()
    assert taken[quiet] == [line] * 5000
    assert sum(len(piece.data) for piece in taken[loud]) <= 32 * MIB


def test_a_workers_file_keeps_its_start_and_end(tmp_path):
    files, log = LogFiles(tmp_path / "logs"), log_of(41)
    for data in (b"first\n", *[b"x" * 9 * MIB] * 4, b"last\n"):
        files.write({log: [OutputPiece(data)]})
    kept = (tmp_path / "logs/worker-41.log").read_bytes()
    assert kept.startswith(b"first\n") and kept.endswith(b"xlast\n") and len(kept) < MAX_FILE_BYTES
    assert f"cut here, once {36 * MIB + 6:,} bytes".encode() in kept


def test_only_the_latest_workers_keep_their_files(tmp_path):
    LogFiles(tmp_path).write({log_of(pid): [OutputPiece(b"x")] for pid in range(1100)})
    assert {each.name for each in tmp_path.iterdir()} == {
        f"worker-{pid}.log" for pid in range(100, 1100)
    }
