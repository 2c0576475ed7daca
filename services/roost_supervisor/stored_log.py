"""Checks the log in Redis before a cluster is resumed, so that `roost up` can say what is wrong."""

import asyncio
import contextlib

from roost.state_dir.folder import CLUSTER_ID, StateDir
from roost.store.cluster_store import ClusterStore
from roost.store.data_loss import HighWaterMark, check_log_reaches, declare_loss
from roost.store.healing import note_checked
from roost.store.leadership import declared_loss, needed_position
from roost.store.outages import store_lost_data
from roost.system.errors import ClusterError, Unavailable


def check_is_whole(state_dir: StateDir, url: str) -> None:
    """Raise if that Redis cannot be reached, or has lost some of the cluster's log."""
    asyncio.run(_check(state_dir, url))


async def _check(state_dir: StateDir, url: str) -> None:
    store = await ClusterStore.connect(url, state_dir.stored(CLUSTER_ID) or "")
    try:
        await check_log_reaches(store, HighWaterMark(store.cluster_id, state_dir).read())
        needed = await needed_position(store)
        # A heal that was stopped just before its end has left the log whole.
        if needed and not await check_log_reaches(store, needed):
            await declare_loss(store, needed)
        if problem := await declared_loss(store):
            raise ClusterError(str(store_lost_data(problem)))
        # A full Redis refuses this, and the GCS then says so.
        with contextlib.suppress(Unavailable):
            await note_checked(store)
    finally:
        await store.close()
