"""Operations on a provider that need neither Redis nor a GCS: checking a spec, and stopping all.

The CLI runs each in a process of its own, with `--check` before a spec is used and with
`--stop-instances` to stop a cluster.
"""

import asyncio
import contextlib
from collections.abc import Collection

from roost.core.model.errors import InvalidInput
from roost.core.model.phrases import listed
from roost.core.model.spec import ClusterSpec
from roost.internal.reports_pb2 import AutoscalerReport, Observation, Report
from roost.state_dir.folder import StateDir
from roost.system.errors import ClusterError
from roost_autoscaler.guard import MAX_CALLS_AT_ONCE, guarded
from roost_autoscaler.provider_factory import provider_for
from roost_autoscaler.providers.interface import Provider, ProviderError

_REDIS_TIMEOUT_S = 1.0


async def check(spec: ClusterSpec, state_dir: StateDir, host: str, needed: Collection[str]) -> None:
    """Raise `ProviderError` if the provider cannot launch for this spec. See `Provider.check`."""
    provider = provider_for(spec, state_dir, host)
    try:
        await guarded(provider.check(needed))
    finally:
        await provider.close()


async def stop_all(spec: ClusterSpec, state_dir: StateDir, host: str) -> None:
    """Terminate every instance with this cluster's tag, and remove the provider's other objects."""
    provider = provider_for(spec, state_dir, host)
    try:
        ids = await guarded(provider.instances())
        slots = asyncio.Semaphore(MAX_CALLS_AT_ONCE)
        if ids:
            await _report_shutdown(state_dir, ids)
        errors = await asyncio.gather(*(_terminate(provider, id, slots) for id in ids))
        if failed := {id: error for id, error in zip(ids, errors, strict=True) if error}:
            first_error, others = next(iter(failed.values())), list(failed)[1:]
            also = f". Also left: {listed(others)}" if others else ""
            raise ProviderError(f"{len(failed)} of {len(ids)} are left. {first_error}{also}")
        await guarded(provider.release())
    finally:
        await provider.close()


async def _report_shutdown(state_dir: StateDir, ids: Collection[str]) -> None:
    """Report that these instances are being shut down on purpose, if Redis still answers.

    Most providers end a raylet with SIGTERM, which it would otherwise report as a preemption.
    """
    # Imported late, so that a cluster with no instances stops without loading Redis' client.
    from roost.store.cluster_store import ClusterStore

    observations = [Observation(instance_id=id, shut_down=True) for id in ids]
    with contextlib.suppress(ClusterError, InvalidInput, TimeoutError):
        async with asyncio.timeout(_REDIS_TIMEOUT_S), contextlib.AsyncExitStack() as stack:
            store = await ClusterStore.of_state_dir(state_dir)
            stack.push_async_callback(store.close)
            await store.send_report(Report(autoscaler=AutoscalerReport(observations=observations)))


async def _terminate(provider: Provider, instance_id: str, slots: asyncio.Semaphore) -> str:
    """Terminate an instance and return its error, if any, so that one failure stops no other."""
    try:
        async with slots:
            await guarded(provider.terminate(instance_id))
    except ProviderError as error:
        return f"{instance_id}: {error}"
    return ""
