"""Deletes a cluster's keys from a Redis that the user runs, when the cluster itself is deleted."""

import asyncio

from roost.store.cluster_store import ClusterStore


def delete_keys(url: str, cluster_id: str) -> None:
    asyncio.run(_delete_keys(url, cluster_id))


async def _delete_keys(url: str, cluster_id: str) -> None:
    store, cursor = await ClusterStore.connect(url, cluster_id), None
    try:
        while cursor != b"0":
            cursor, keys = await store.redis.command(
                "SCAN", cursor or 0, "MATCH", store.key("*"), "COUNT", 1000
            )
            if keys:
                await store.redis.command("UNLINK", *keys)
    finally:
        await store.close()
