"""Tests how the cause of a process's failure is picked out of what it wrote."""

import pytest

from roost.system.failure_summary import read_log_tail, summarize_failure

ENTRY = '{"event": "serving"}\n'
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1\n    f()\nKeyError: 1\n'


@pytest.mark.parametrize(
    ("output", "summary"),
    [
        ("", ""),
        (f"{ENTRY}error: no port\na library's farewell\n", "no port"),
        ("error: it lacks {GPU: 1}\n", "it lacks {GPU: 1}"),
        (f"error: of an earlier run\n{ENTRY}", ""),
        (f"error: of an earlier run\n{ENTRY}{TRACEBACK}", "KeyError: 1"),
        ("a\nb\n\nc\nd\n", "b / c / d"),
        ("a\n  indented\n", "indented"),
        ("x" * 1000 + "y", "x" * 599 + "y"),
    ],
)
def test_the_summary_is_what_follows_the_last_log_entry(output, summary):
    assert summarize_failure(output) == summary


def test_only_the_end_of_a_log_is_read_and_a_missing_one_is_empty(tmp_path):
    log = tmp_path / "node.log"
    assert read_log_tail(log) == ""
    log.write_bytes(ENTRY.encode() * 10_000 + b"error: \xff\n")
    assert len(read_log_tail(log)) < 10_000
    assert summarize_failure(read_log_tail(log)) == "\ufffd"
