"""Tests the bound on the key-value store."""

from roost import protocol as p
from roost_raylet.clients import kv


def entry(key, size_bytes, job_id):
    return p.KvEntry((b"", key), bytes(size_bytes - len(key)), job_id, "")


def test_a_full_store_names_the_largest_job_and_has_room_again_when_that_ends(monkeypatch):
    monkeypatch.setattr(kv, "KV_BYTES", 10 * 1024)
    announced = []
    table = kv.KvTable(announced.append)
    for each in (entry(b"a", 8192, "large"), entry(b"b", 1, "small"), entry(b"c", 1, "small")):
        assert not table.why_full(each)
        table.set(each.key, each)
    assert announced == ["large", "small"]
    assert "8,192 of them by job large" in table.why_full(entry(b"d", 1, "small"))
    assert not table.why_full(entry(b"a", 8192, "small"))

    table.end_job("large")
    assert table.matching((b"", b""), by_prefix=True) == [(b"", b"b"), (b"", b"c")]
    assert not table.why_full(entry(b"d", 8192, "small"))
