"""Workers ask for their next item before they work on this one."""

import ray


@ray.remote
class Source:
    def __init__(self, count):
        self.items = iter(range(count))

    def take(self):
        return next(self.items, None)


@ray.remote
class Worker:
    def __init__(self, source):
        self.source = source

    @ray.method(num_returns=2)
    def run(self):
        count = total = 0
        upcoming = self.source.take.remote()
        while (item := ray.get(upcoming)) is not None:
            upcoming = self.source.take.remote()
            count, total = count + 1, total + item * item
        return count, total


with ray.init():
    source = Source.remote(300)
    workers = [Worker.remote(source) for _ in range(3)]
    counts, totals = zip(*[worker.run.remote() for worker in workers], strict=True)
    print("items:", sum(ray.get(list(counts))), "sum of squares:", sum(ray.get(list(totals))))
print("still connected:", ray.is_initialized())
