"""A driver that keeps tasks, actors and groups going: `driver.py NAME JOURNAL`.

All its work may be retried without limit, so it fails only if it loses its own job. The one that
is named `submitted` is the command of a job with retries.
"""

import contextlib
import fcntl
import itertools
import os
import sys
import threading
import time
import traceback
import uuid
from pathlib import Path

import journal
import pace
import pipeline

import roost
import roost.cloudpickle
from roost.util.scheduling_strategies import PlacementGroupSchedulingStrategy

CALLS_REST_S = 0.5
CALLS_AT_ONCE = 3
ROUNDS_PER_REPLACEMENT = 6
NAME, JOURNAL = sys.argv[1:]
FOR_EVER = {"max_restarts": -1, "max_task_retries": -1}


def note(kind, subject, **fields):
    journal.note(JOURNAL, kind, subject, **fields)


def lock_gpu():
    """Lock a file for this process's GPU, so that the kernel detects a device granted twice."""
    (gpu,) = roost.get_gpu_ids()
    device = f"{roost.get_runtime_context().get_node_id()}-{gpu}"
    lock = open(f"{JOURNAL}.{device}", "w")  # noqa: SIM115
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        note("wrong", f"two processes hold GPU {device}")
    return lock


@roost.remote(num_cpus=0.5, num_gpus=1, max_retries=-1)
def square(number):
    with lock_gpu():
        time.sleep(0.02)
    return number * number


@roost.remote(num_cpus=0.5, max_retries=-1)
def add(*numbers):
    note("worker", f"{NAME} task", pid=os.getpid())
    return sum(numbers)


@roost.remote(num_cpus=0.25, **FOR_EVER)
class Counter:
    """An actor that counts its calls, and tells its incarnations apart."""

    def __init__(self, role):
        self.lock = lock_gpu() if roost.get_gpu_ids() else None
        self.incarnation, self.count, self.last_number = uuid.uuid4().hex, 0, None
        note("worker", f"{NAME} {role}", pid=os.getpid())

    def next(self, number=None):
        """Count a call. One with a number must follow the last that this incarnation had."""
        if self.last_number is not None and number != self.last_number + 1:
            note("wrong", f"an actor of {NAME} had call {number} after call {self.last_number}")
        self.last_number = number
        self.count += 1
        return self.incarnation, self.count


def call_an_actor(counter):
    """Call one actor for ever, and note any call that is lost, repeated or out of order.

    Actor calls need no decision of the GCS, so these go on while the GCS or Redis is down.
    """
    counts, current, numbers = {}, None, itertools.count()
    while True:
        began_s = time.monotonic()
        calls = [counter.next.remote(next(numbers)) for _ in range(CALLS_AT_ONCE)]
        for incarnation, count in roost.get(calls):
            if count != counts.get(incarnation, 0) + 1:
                note("wrong", f"call {counts.get(incarnation, 0) + 1} to an actor counted {count}")
            if incarnation != current and incarnation in counts:
                note("wrong", "an actor answered after it had been replaced")
            counts[incarnation], current = count, incarnation
        note("call", NAME, began_s=began_s)
        pace.rest(JOURNAL, began_s, CALLS_REST_S)


def run_tasks(number):
    total = roost.get(add.remote(square.remote(number), square.remote(number + 1)))
    if total != number**2 + (number + 1) ** 2:
        note("wrong", f"the squares from {number} came to {total}")


def run_in_a_group():
    group = roost.util.placement_group([{"CPU": 0.5}] * 2, strategy="SPREAD")
    inside = add.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group))
    if (total := roost.get(inside.remote(1, 2))) != 3:
        note("wrong", f"1 and 2 came to {total} in a group")
    roost.util.remove_placement_group(group)


def replace_detached_actors():
    """Create a detached actor, then call and kill the older ones.

    Those include the actors of earlier drivers of this name, which must still answer.
    """
    older = roost.util.list_named_actors()
    name = f"{NAME}-{uuid.uuid4().hex[:8]}"
    roost.get(Counter.options(name=name, lifetime="detached").remote("detached").next.remote())
    note("actor", name)
    for name in older:
        actor = roost.get_actor(name)
        roost.get(actor.next.remote())
        note("given up", name)
        roost.kill(actor)
        while name in roost.util.list_named_actors():
            time.sleep(0.02)


def go_round():
    for number in itertools.count():
        began_s = time.monotonic()
        run_tasks(number)
        if number % ROUNDS_PER_REPLACEMENT == 1:
            replace_detached_actors()
        if number % ROUNDS_PER_REPLACEMENT == 3:
            run_in_a_group()
        note("round", NAME, began_s=began_s)
        pace.rest(JOURNAL, began_s)


@roost.remote(num_cpus=0, resources={"burst": 0.5}, num_returns=2, max_retries=0)
def make_and_leave(seed):
    """Make objects that cannot be made again, on a node that then has nothing to do."""
    node_id = roost.get_runtime_context().get_node_id()
    return (node_id, roost.put(pipeline.part(seed))), pipeline.part(seed + 1)


def follow_orders(try_number, notes, seen):
    """Make objects on a node that will leave, and read them later, each when the rig says so."""
    refs = []
    while True:
        began_s = time.monotonic()
        for verb, order in notes["order"].items():
            if seen.get(verb) == order:
                continue
            seen[verb], seed = order, order["seed"]
            if verb == "make":
                small, large = make_and_leave.remote(seed)
                node_id, put = roost.get(small)
                refs = [put, large]
                note(verb, seed, node=node_id)
            else:
                if roost.get(refs) != [pipeline.part(seed), pipeline.part(seed + 1)]:
                    note("wrong", "the objects that were handed over")
                note(verb, seed, number=try_number)
        pace.rest(JOURNAL, began_s)


def be_a_try():
    """Run as a try of the submitted job. The actor's name is free only if the last is over."""
    while not roost.is_initialized():
        # A try may start just before an outage, and a job that fails is not run again.
        with contextlib.suppress(ConnectionError):
            roost.init(namespace=NAME)
        time.sleep(0.1)
    number = int(os.environ["ROOST_JOB_TRY"])
    # The orders that are there by now were for earlier tries.
    notes = journal.Journal(Path(JOURNAL))
    in_a_thread(follow_orders, number, notes, notes["order"])
    note("try", number, node=roost.get_runtime_context().get_node_id())
    call_an_actor(Counter.options(name="one-for-each-try").remote("actor"))


def be_a_driver():
    roost.init(namespace=NAME)
    in_a_thread(call_an_actor, Counter.options(num_gpus=1).remote("actor"))
    if NAME == "remote":
        in_a_thread(pipeline.run, NAME, JOURNAL)
    go_round()


def in_a_thread(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def end(failure):
    traceback.print_exception(failure.exc_value)
    os._exit(1)


if __name__ == "__main__":
    for module in (journal, pipeline):
        roost.cloudpickle.register_pickle_by_value(module)
    threading.excepthook = end
    if NAME == "submitted":
        be_a_try()
    else:
        be_a_driver()
