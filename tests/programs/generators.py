"""A task or a method hands over its results one at a time."""

import asyncio

import numpy as np
import ray


@ray.remote
def blocks(count, fail_at=None):
    for index in range(count):
        if index == fail_at:
            raise OSError(f"block {index} is unreadable")
        yield np.full(50_000, index)


@ray.remote
def total(block):
    return int(block.sum())


@ray.remote
class Ticker:
    async def ticks(self, count):
        for tick in range(count):
            await asyncio.sleep(0)
            yield tick


ray.init()
stream = blocks.remote(4)
print("is a generator:", isinstance(stream, ray.ObjectRefGenerator))
print("totals:", ray.get([total.remote(ref) for ref in stream]))

try:
    for ref in blocks.remote(4, fail_at=2):
        print("read block", ray.get(ref)[0])
except OSError as error:
    print("stopped:", error.cause)

first, second = blocks.options(num_returns=2).remote(2)
print("a fixed number:", ray.get(first)[0], ray.get(second)[0])

streams, seen = [blocks.remote(1), blocks.remote(3)], 0
while streams:
    (ready,), streams = ray.wait(streams)
    if next(ready, None) is not None:
        seen += 1
        streams.append(ready)
print("blocks from two streams:", seen)


async def listen(ticker):
    return [await ref async for ref in ticker.ticks.remote(3)]


print("ticks:", asyncio.run(listen(Ticker.remote())))
