"""A look at the stored log before a cluster is resumed, so that `up` can say what is wrong."""

import asyncio

from roost.bus.data_loss import HighMark
from roost.bus.home import CLUSTER_ID, Home
from roost.bus.streams import Bus


def check_is_whole(home: Home, url: str) -> None:
    asyncio.run(_check(home, url))


async def _check(home: Home, url: str) -> None:
    bus = await Bus.connect(url, home.stored(CLUSTER_ID) or "")
    try:
        await HighMark(bus, home).check_redis()
    finally:
        await bus.close()
