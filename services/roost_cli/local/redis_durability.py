"""Asks the user's own Redis whether it syncs every write to disk, so that `roost up` can warn."""

import asyncio
import contextlib

from roost.state_dir.folder import DEFAULT_CLUSTER_ID
from roost.store.cluster_store import ClusterStore
from roost.system.errors import Unavailable

_DURABLE = {"appendonly": "yes", "appendfsync": "always"}


def durability_warning(url: str) -> str | None:
    """Return a warning if a crash of that Redis can lose writes. Raises if it cannot be reached."""
    return asyncio.run(_durability_warning(url))


async def _durability_warning(url: str) -> str | None:
    """Return a warning if Redis may lose acknowledged writes, or None if not or unknown."""
    async with contextlib.AsyncExitStack() as stack:
        store = await ClusterStore.connect(url, DEFAULT_CLUSTER_ID)
        stack.push_async_callback(store.close)
        try:
            reply = await store.redis.command("CONFIG", "GET", "append*")
        except Unavailable:  # A managed Redis may forbid CONFIG.
            return None
    found = {
        key.decode(): value.decode() for key, value in zip(reply[::2], reply[1::2], strict=True)
    }
    differing = [f"{key} {found.get(key)}" for key in _DURABLE if found.get(key) != _DURABLE[key]]
    if not differing:
        return None
    return (
        f"Redis at {store.redis.address} has {' and '.join(differing)}, so a crash of it can lose "
        "decisions that were already acted on. Set appendonly yes and appendfsync always."
    )
