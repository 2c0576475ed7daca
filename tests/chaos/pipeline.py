"""A pipeline of large objects, whose every result is checked. `driver.py` runs it again and again.

Its stages have several returns, a generator and nested tasks. It keeps references only to the last
ones, so a lost result must be made again through the whole chain.
"""

import random
import time
import zlib

import journal
import pace

import roost

# Even a half is too large to travel in a message.
PART_BYTES = 256 * 1024

stage = roost.remote(num_cpus=0.5, max_retries=-1)


def part(seed):
    return random.Random(seed).randbytes(PART_BYTES)


def mixed(left, right):
    return (int.from_bytes(left) ^ int.from_bytes(right)).to_bytes(PART_BYTES)


def halves(data):
    return data[: PART_BYTES // 2], data[PART_BYTES // 2 :]


@stage
def load(journal_path, seed):
    journal.note(journal_path, "loaded", seed)
    return part(seed), part(seed + 1)


@stage
def mix(left, right):
    return mixed(left, right)


@stage
def split(data):
    yield from halves(data)


@stage
def reverse(data):
    return data[::-1]


@stage
def reverse_in_a_child(data):
    return roost.get(reverse.remote(data))


@stage
def reverse_and_own(data):
    """Return this node's id and a reference to a child's result, which this node owns."""
    child = reverse.remote(data)
    roost.wait([child], fetch_local=False)
    return roost.get_runtime_context().get_node_id(), child


@stage
def checksum(data):
    return zlib.crc32(data)


def run(name, journal_path):
    """Run one pipeline after another. Each rests before its results are read."""
    began_s = time.monotonic()
    while True:
        seed = random.getrandbits(48)
        results = _start(journal_path, seed)
        pace.rest(journal_path, began_s)
        began_s = time.monotonic()
        _check(journal_path, seed, *results)
        journal.note(journal_path, "pipeline", name, began_s=began_s)


def _start(journal_path, seed):
    """Run every stage, and return references to the last ones' results, which are not fetched."""
    spread = {"scheduling_strategy": "SPREAD"}
    parts = load.options(num_returns=2, **spread).remote(str(journal_path), seed)
    first, second = split.remote(mix.options(**spread).remote(*parts))
    results = reverse_in_a_child.remote(first), reverse_and_own.options(**spread).remote(second)
    roost.wait(list(results), num_returns=2, fetch_local=False)
    return results


def _check(journal_path, seed, first, owned):
    """Note a result that is wrong. Any error ends the driver, but for the loss of an owner."""
    expected = [half[::-1] for half in halves(mixed(part(seed), part(seed + 1)))]
    if roost.get([checksum.remote(first), first]) != [zlib.crc32(expected[0]), expected[0]]:
        journal.note(journal_path, "wrong", f"the first result of pipeline {seed}")
    owner_id, second = roost.get(owned)
    try:
        if roost.get(second) != expected[1]:
            journal.note(journal_path, "wrong", f"the second result of pipeline {seed}")
    except roost.exceptions.OwnerDiedError:
        # The rig checks that this node did die.
        journal.note(journal_path, "owner died", seed, node=owner_id)
