"""Tests the parsing of times as people type them."""

import time
from datetime import datetime

import pytest

from roost.core.model.errors import InvalidInput
from roost.history.clock import iso_time
from roost_cli.inputs.times import parse_time

MORNING = datetime(2026, 3, 2, 8, 30)


@pytest.fixture(autouse=True)
def two_hours_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-2")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("23:10", "2026-03-01T23:10:00.000"),
        ("3:05", "2026-03-02T03:05:00.000"),
        ("03:05:07.250", "2026-03-02T03:05:07.250"),
        ("yesterday 03:05", "2026-03-01T03:05:00.000"),
        ("today 23:00", "2026-03-02T23:00:00.000"),
        ("07:00Z", "2026-03-01T09:00:00.000"),
        ("2026-03-01", "2026-03-01T00:00:00.000"),
        (" 2026-03-01 23:10 ", "2026-03-01T23:10:00.000"),
        ("2026-03-01T21:10:05Z", "2026-03-01T23:10:05.000"),
        ("2026-03-01 21:10 UTC", "2026-03-01T23:10:00.000"),
        ("2026-03-01T16:10:05.123456-05:00", "2026-03-01T23:10:05.123"),
        ("20260301T211005Z", "2026-03-01T23:10:05.000"),
        ("1772406000.5", "2026-03-02T01:00:00.500"),
        ("1772406000500", "2026-03-02T01:00:00.500"),
        ("1772406000500.25", "2026-03-02T01:00:00.500"),
        ("1772406000500123456", "2026-03-02T01:00:00.500"),
        ("2026-03-01 3:05", "2026-03-01T03:05:00.000"),
        ("2026-03-01 21:10:05 +0000", "2026-03-01T23:10:05.000"),
        ("11pm", "2026-03-01T23:00:00.000"),
        ("yesterday 12:10 AM", "2026-03-01T00:10:00.000"),
        ("yesterday", "2026-03-01T00:00:00.000"),
    ],
)
def test_a_moment(typed, meant):
    assert iso_time(parse_time(typed, "--at", MORNING).unix_ms) == f"{meant}+02:00"


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("now", 0),
        ("10m", 600),
        ("-90s", 90),
        ("1h30m", 5400),
        ("1.5 hours ago", 5400),
        ("now-2d", 172_800),
    ],
)
def test_a_time_ago(typed, seconds):
    parsed = parse_time(typed, "--at")
    assert (parsed.WhichOneof("kind"), parsed.ago_ms) == ("ago_ms", seconds * 1000)


@pytest.mark.parametrize(
    "typed",
    ["", "90", "-5", "+10m", "10 moons", "25:00", "13pm", "2026-02-30", "nan", "1e9", "9" * 999],
)
def test_anything_else_is_refused(typed):
    with pytest.raises(InvalidInput, match="--at takes a time such as"):
        parse_time(typed, "--at")
