"""Tasks that call tasks, deeper than the cluster has CPUs: a merge sort and a failing branch."""

import heapq
import random

import ray


@ray.remote
def merge_sort(numbers):
    if len(numbers) <= 250:
        return sorted(numbers)
    middle = len(numbers) // 2
    halves = [merge_sort.remote(numbers[:middle]), merge_sort.remote(numbers[middle:])]
    return list(heapq.merge(*ray.get(halves)))


class BadLeaf(Exception):
    def __init__(self, leaf):
        super().__init__(leaf)
        self.leaf = leaf


@ray.remote
def descend(depth):
    if depth == 0:
        raise BadLeaf("left-left")
    return ray.get(descend.remote(depth - 1))


@ray.remote
def add(a, b):
    return a + b


ray.init()
numbers = random.Random(1).sample(range(10_000), 2000)
print("sorted:", ray.get(merge_sort.remote(numbers)) == sorted(numbers))

level = [ray.put(n) for n in range(16)]
while len(level) > 1:
    level = [add.remote(*level[at : at + 2]) for at in range(0, len(level), 2)]
print("tree sum:", ray.get(level[0]))

try:
    ray.get(descend.remote(2))
except BadLeaf as error:
    print("bad leaf:", error.leaf, isinstance(error, ray.exceptions.RayTaskError))
