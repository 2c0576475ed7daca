"""`wait` keeps a fast caller from burying a slow actor, and `cancel` drops the stragglers."""

import asyncio
import time

import ray
from ray.exceptions import PendingCallsLimitExceeded, TaskCancelledError

LIMIT = 4


@ray.remote
class Sink:
    def __init__(self):
        self.active = self.most = 0

    async def write(self, record):
        self.active += 1
        self.most = max(self.most, self.active)
        await asyncio.sleep(0.005)
        self.active -= 1
        return record

    async def stall(self):
        await asyncio.Event().wait()

    def most_at_once(self):
        return self.most


@ray.remote
def search(seconds):
    for _ in range(seconds * 100):
        time.sleep(0.01)
    return seconds


sink, pending, written = Sink.remote(), [], []
for record in range(40):
    if len(pending) == LIMIT:
        ready, pending = ray.wait(pending)
        written += ray.get(ready)
    pending.append(sink.write.remote(record))
written += ray.get(pending)
print("written:", sorted(written) == list(range(40)))
print("within the limit:", ray.get(sink.most_at_once.remote()) <= LIMIT)

(first,), stragglers = ray.wait([search.remote(600), search.remote(0)])
print("first answer:", ray.get(first))
ray.cancel(stragglers[0])
try:
    ray.get(stragglers[0])
except TaskCancelledError:
    print("the straggler was cancelled")

strict, accepted = Sink.options(max_pending_calls=2).remote(), []
try:
    while True:
        accepted.append(strict.stall.remote())
except PendingCallsLimitExceeded:
    print("calls accepted:", len(accepted))
