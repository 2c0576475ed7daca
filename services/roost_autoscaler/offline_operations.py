"""What is asked of a provider while no cluster runs. Neither needs Redis or a GCS."""

import asyncio
import contextlib
from collections.abc import Collection

from roost.core.model.errors import InvalidInput
from roost.core.model.spec import ClusterSpec
from roost.internal.reports_pb2 import AutoscalerReport, Observation, Report
from roost.state_dir.folder import StateDir
from roost.system.errors import ClusterError
from roost_autoscaler.guard import MAX_CALLS_AT_ONCE, guarded
from roost_autoscaler.providers import provider_for
from roost_autoscaler.providers.interface import Provider, ProviderError

_REDIS_PATIENCE_S = 1.0


async def check(spec: ClusterSpec, state_dir: StateDir, host: str, needed: Collection[str]) -> None:
    provider = provider_for(spec, state_dir, host)
    try:
        await guarded(provider.check(needed))
    finally:
        await provider.close()


async def stop_all(spec: ClusterSpec, state_dir: StateDir, host: str) -> None:
    """End every instance with this cluster's tag, and what the provider keeps beside them."""
    provider = provider_for(spec, state_dir, host)
    try:
        ids, slots = await guarded(provider.instances()), asyncio.Semaphore(MAX_CALLS_AT_ONCE)
        if ids:
            await _tell_gcs(state_dir, ids)
        errors = await asyncio.gather(*(_terminate(provider, id, slots) for id in ids))
        if failed := [error for error in errors if error]:
            raise ProviderError(f"{len(failed)} of {len(ids)} are left. {failed[0]}")
        await guarded(provider.release())
    finally:
        await provider.close()


async def _tell_gcs(state_dir: StateDir, ids: Collection[str]) -> None:
    """Most providers end a raylet with SIGTERM, which it would report as a preemption."""
    # Late, so that a cluster with no instances stops without loading Redis' client.
    from roost.store.streams import ClusterStore

    observations = [Observation(instance_id=id, shut_down=True) for id in ids]
    with contextlib.suppress(ClusterError, InvalidInput, TimeoutError):
        async with asyncio.timeout(_REDIS_PATIENCE_S), contextlib.AsyncExitStack() as stack:
            store = await ClusterStore.of_state_dir(state_dir)
            stack.push_async_callback(store.close)
            await store.send_report(Report(autoscaler=AutoscalerReport(observations=observations)))


async def _terminate(provider: Provider, instance_id: str, slots: asyncio.Semaphore) -> str:
    """Returns its error, so that one bad instance leaves no other running."""
    try:
        async with slots:
            await guarded(provider.terminate(instance_id))
    except ProviderError as error:
        return f"{instance_id}: {error}"
    return ""
