"""A word count, whose mappers return one partition for each reducer."""

import zlib
from collections import Counter

import ray

REDUCERS = 3
TEXT = "the hen and the owl sat on the roost while the fox and the stoat sat under it"


@ray.remote(num_returns=REDUCERS, scheduling_strategy="SPREAD")
def split(words, start, stop):
    partitions = [[] for _ in range(REDUCERS)]
    for word in words[start:stop]:
        partitions[zlib.crc32(word.encode()) % REDUCERS].append(word)
    return partitions


@ray.remote
def count(*partitions):
    return Counter(word for partition in partitions for word in partition)


@ray.remote
def combine(refs):
    return sum(ray.get(refs), Counter())


words = TEXT.split() * 10_000
shared = ray.put(words)
mapped = [split.remote(shared, at, at + 45_000) for at in range(0, len(words), 45_000)]
counts = ray.get(combine.remote([count.remote(*column) for column in zip(*mapped, strict=True)]))
for word, times in sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:4]:
    print(word, times)
