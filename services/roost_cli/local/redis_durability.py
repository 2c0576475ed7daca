"""Asks the user's own Redis whether it can keep a cluster, for `roost up` to refuse or warn."""

import asyncio
import contextlib

from roost.state_dir.folder import DEFAULT_CLUSTER_ID
from roost.store.cluster_store import ClusterStore
from roost.store.connection import NEEDED_SERVER
from roost.store.outages import Outage
from roost.system.errors import ClusterError, Unavailable

_DURABLE = {"appendonly": "yes", "appendfsync": "always"}


def durability_warnings(url: str) -> list[str]:
    """Return a warning for each way in which that Redis may lose data. Raises if it is unusable."""
    return asyncio.run(_durability_warnings(url))


async def _durability_warnings(url: str) -> list[str]:
    async with contextlib.AsyncExitStack() as stack:
        store = await ClusterStore.connect(url, DEFAULT_CLUSTER_ID)
        stack.push_async_callback(store.close)
        await store.redis.check_version()
        await _check_trimming(store)
        info, settings = await store.redis.info(), {}
        if "aof_enabled" in info:
            settings["appendonly"] = "yes" if info["aof_enabled"] == "1" else "no"
        if "maxmemory_policy" in info:
            settings["maxmemory-policy"] = info["maxmemory_policy"]
        with contextlib.suppress(Unavailable):  # A managed Redis may forbid CONFIG.
            for pattern in ("append*", "maxmemory-policy"):
                words = [w.decode() for w in await store.redis.command("CONFIG", "GET", pattern)]
                settings.update(zip(words[::2], words[1::2], strict=True))
    title, warnings = f"Redis at {store.redis.address}", []
    if weak := [f"{k} {settings[k]}" for k, v in _DURABLE.items() if settings.get(k, v) != v]:
        warnings.append(
            f"{title} has {' and '.join(weak)}, so a crash of it can lose decisions that were "
            "already acted on. Set appendonly yes and appendfsync always."
        )
    if (policy := settings.get("maxmemory-policy", "noeviction")) != "noeviction":
        warnings.append(
            f"{title} has maxmemory-policy {policy}, so it may delete the cluster's data when it "
            "is full. Set maxmemory-policy noeviction."
        )
    needed = _DURABLE | {"maxmemory-policy": "noeviction"}
    if hidden := [f"{key} {value}" for key, value in needed.items() if key not in settings]:
        warnings.append(f"{title} hides its settings. Check that it has {' and '.join(hidden)}.")
    return warnings


async def _check_trimming(store: ClusterStore) -> None:
    """Raise `ClusterError` if Redis cannot trim a stream by id, whatever it says of its version."""
    key = store.key("never-set")
    try:
        # An old Redis may not read XTRIM's options for a missing key. This range is as new as they.
        await store.redis.command("XRANGE", key, "(0-0", "+")
        await store.redis.command("XTRIM", key, "MINID", 0)
    except Outage:
        # That is no fault of the version, and the cluster gives its own reason for it.
        return
    except Unavailable as error:
        raise ClusterError(f"{error}. So it cannot trim streams. {NEEDED_SERVER}") from None
