"""A look at the stored log before a cluster is resumed, so that `up` can say what is wrong."""

import asyncio

from roost.bus.home import CLUSTER_ID, REDIS_URL, Home
from roost.bus.loss import HighMark
from roost.bus.streams import Bus


def check_is_whole(home: Home) -> None:
    asyncio.run(_check(home))


async def _check(home: Home) -> None:
    bus = await Bus.connect(home.stored(REDIS_URL) or "", home.stored(CLUSTER_ID) or "")
    try:
        await HighMark(bus, home).check_redis()
    finally:
        await bus.close()
