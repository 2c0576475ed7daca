"""Checks the log in Redis before a cluster is resumed, so that `roost up` can say what is wrong."""

import asyncio

from roost.state_dir.folder import CLUSTER_ID, StateDir
from roost.store.cluster_store import ClusterStore
from roost.store.data_loss import HighWaterMark


def check_is_whole(state_dir: StateDir, url: str) -> None:
    """Raise if that Redis cannot be reached, or has lost some of the cluster's log."""
    asyncio.run(_check(state_dir, url))


async def _check(state_dir: StateDir, url: str) -> None:
    store = await ClusterStore.connect(url, state_dir.stored(CLUSTER_ID) or "")
    try:
        await HighWaterMark(store, state_dir).check_redis()
    finally:
        await store.close()
