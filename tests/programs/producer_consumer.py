"""Producers and consumers meet at a bounded queue."""

import asyncio

import ray
from ray.util.queue import Empty, Full, Queue


@ray.remote
def produce(queue, numbers):
    for number in numbers:
        queue.put(number)


@ray.remote
class Consumer:
    async def run(self, queue):
        total = 0
        while (number := await queue.get_async()) is not None:
            total += number
        return total


ray.init()
queue = Queue(maxsize=3)
consumers = [Consumer.remote() for _ in range(2)]
totals = [consumer.run.remote(queue) for consumer in consumers]
ray.get([produce.remote(queue, range(start, 100, 2)) for start in range(2)])
for _ in consumers:
    asyncio.run(queue.put_async(None))
print("total:", sum(ray.get(totals)), "empty:", queue.empty())

try:
    queue.get(timeout=0.05)
except Empty:
    print("nothing came")
queue.put_nowait_batch(["a", "b", "c"])
try:
    queue.put_nowait("d")
except Full:
    print("full:", queue.full(), len(queue))
print(queue.get_nowait_batch(2), queue.get_nowait())
queue.shutdown()
