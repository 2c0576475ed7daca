"""Where nodes come from."""

import asyncio

from roost.bus.errors import ClusterError
from roost.bus.home import LOOPBACK, Home
from roost.core.spec import PROCESS_PROVIDER, ClusterSpec
from roost_autoscaler.providers.interface import Provider
from roost_autoscaler.providers.process import ProcessProvider


def provider_for(spec: ClusterSpec, home: Home, host: str) -> Provider:
    if spec.provider != PROCESS_PROVIDER:
        raise ClusterError(
            f"Roost cannot launch nodes on provider {spec.provider!r}: rehearse the file with "
            "`roost up --local`, or join nodes by hand with `roost raylet --address`"
        )
    return ProcessProvider(home, host)


async def stop_all(home: Home) -> None:
    """End every instance with this cluster's tag."""
    provider = ProcessProvider(home, LOOPBACK)
    await asyncio.gather(*map(provider.terminate, await provider.instances()))
