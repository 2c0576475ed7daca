"""Tests what `roost up` and a GCS make of a Redis that is too old, or may lose data."""

import pytest

from roost.state_dir.folder import REDIS_URL, TOKEN, StateDir
from roost.store.connection import RedisConnection
from roost.system.errors import ClusterError
from roost_cli.local.redis_durability import durability_warnings
from roost_gcs.service import serve
from tests.support.redis import running_redis

WEAK = ("--maxmemory-policy", "allkeys-lru", "--appendonly", "no")


def without(*commands):
    return [word for command in commands for word in ("--rename-command", command, "")]


@pytest.mark.parametrize(
    ("settings", "warnings"),
    [
        ((), []),
        (WEAK, ["has appendonly no, so", "has maxmemory-policy allkeys-lru"]),
        ((*WEAK, *without("INFO")), ["has appendonly no, so", "has maxmemory-policy allkeys-lru"]),
        (
            (*WEAK, *without("CONFIG")),
            ["has appendonly no", "allkeys-lru", "Check that it has appendfsync always."],
        ),
        (without("CONFIG", "INFO"), ["appendfsync always and maxmemory-policy noeviction"]),
    ],
    ids=["sound", "weak", "no INFO", "no CONFIG", "neither"],
)
def test_each_way_to_lose_data_has_a_warning(settings, warnings):
    with running_redis(*settings) as url:
        found = durability_warnings(url)
    assert all(words in text for words, text in zip(warnings, found, strict=True)), found


def test_a_redis_that_cannot_trim_is_refused():
    with running_redis(*without("XTRIM")) as url, pytest.raises(ClusterError, match="cannot trim"):
        durability_warnings(url)


@pytest.fixture
def old_redis_url(redis_url, monkeypatch):
    """A real Redis, whose answer to INFO is replaced by an old one's."""
    command = RedisConnection.command

    async def as_old(self, *words, **options):
        if words[0] == "INFO":
            return b"# Server\r\nredis_version:6.0.16\r\n"
        return await command(self, *words, **options)

    monkeypatch.setattr(RedisConnection, "command", as_old)
    return redis_url


def test_up_refuses_an_old_redis(old_redis_url):
    with pytest.raises(ClusterError, match=r"has version 6\.0\.16\. Roost needs Redis 6\.2"):
        durability_warnings(old_redis_url)


async def test_a_gcs_refuses_an_old_redis(old_redis_url, tmp_path, monkeypatch):
    monkeypatch.setenv("ROOST_HOME", str(tmp_path))
    StateDir(tmp_path).store(REDIS_URL, old_redis_url)
    StateDir(tmp_path).store(TOKEN, "made-up")
    with pytest.raises(ClusterError, match=r"has version 6\.0\.16"):
        await serve("127.0.0.1", 0)
