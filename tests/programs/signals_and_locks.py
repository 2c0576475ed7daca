"""Async and threaded actors as a signal, a lock and a barrier between tasks."""

import asyncio
import threading

import ray


@ray.remote(num_cpus=0)
class Signal:
    def __init__(self):
        self.event = asyncio.Event()

    def send(self):
        self.event.set()

    async def wait(self):
        await self.event.wait()


@ray.remote
class Account:
    def __init__(self):
        self.lock, self.balance = asyncio.Lock(), 0

    async def acquire(self):
        await self.lock.acquire()
        return self.balance

    async def release(self, balance):
        self.balance = balance
        self.lock.release()


@ray.remote(max_concurrency=3)
class Barrier:
    def __init__(self):
        self.barrier = threading.Barrier(3)

    def meet(self):
        return self.barrier.wait()


@ray.remote
def deposit(signal, times):
    ray.get(signal.wait.remote())
    account = Account.options(name="account", get_if_exists=True).remote()
    for _ in range(times):
        ray.get(account.release.remote(ray.get(account.acquire.remote()) + 1))


async def meet_all(barrier):
    return sorted(await asyncio.gather(*[barrier.meet.remote() for _ in range(3)]))


ray.init(namespace="bank")
signal, account = Signal.remote(), Account.options(name="account").remote()
deposits = [deposit.remote(signal, 20) for _ in range(4)]
print("done before the signal:", len(ray.wait(deposits, timeout=0.1)[0]))
signal.send.remote()
ray.get(deposits)
print("balance:", ray.get(account.acquire.remote()))
print("met at the barrier:", asyncio.run(meet_all(Barrier.remote())))
