"""What is measured, and how. The same code runs on both systems, through `trial.api`.

Each measure returns one figure for each of its rows. Every timed region ends with the driver
holding the answer. Nothing heavy is imported before the start-up has been timed.
"""

import os
import random
import signal
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from tests.bench.side_by_side import library_measures
from tests.bench.side_by_side.trial import (
    SLOT,
    autoscaled,
    for_a_library,
    four_nodes,
    no_cluster,
    one_node,
    three_more_nodes,
    three_nodes,
)
from tests.bench.timing import seconds_of

MIB = 2**20
OBJECT_BYTES = 100 * 10**6
PAGE_BYTES = 4096
SHORT_S, LONG_S = 0.001, 1.0
TIMEOUT_S = 120
PIPELINE_BLOCKS, BLOCK_BYTES, STAGE_S = 36, 8 * 10**6, 0.2
# Ray's autoscaler wakes every 5 s, and its health checks come every 3 s.
AUTOSCALER_PERIOD_S, HEALTH_CHECK_PERIOD_S = 5, 3


class Row(NamedTuple):
    """One row of the report. `at_most` and `at_least` are targets for Roost's figure over Ray's."""

    title: str
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None


class Measure(NamedTuple):
    """The function that takes some figures, the one that starts its cluster, and their rows."""

    take: Callable
    cluster: Callable
    rows: tuple[Row, ...]
    # It runs one of Ray's libraries, and shares its cluster with no other measure.
    needs_wheel: bool


# In the order in which they run. Those on the same kind of cluster share one.
MEASURES = {}


def measure(cluster, *rows, needs_wheel=False):
    def register(take):
        MEASURES[take.__name__] = Measure(take, cluster, rows, needs_wheel)
        return take

    return register


@measure(one_node, Row("import and init to first result", "s", at_most=0.25))
def start(trial):
    return [trial.first_result_s]


@measure(one_node, Row("idle memory of all services (PSS)", "MiB", at_most=0.5))
def memory(trial):
    """Sum the memory of every process but the driver, 5 s after the warm-up.

    Redis and idle workers are included.
    """
    import psutil

    time.sleep(trial.seconds(2))
    others = [each for each in psutil.process_iter() if each.pid not in (1, os.getpid())]
    return [sum(map(pss_bytes, others)) / MIB]


@measure(
    one_node,
    Row("task round trip, p50", "ms", at_most=0.6),
    Row("tasks per second", at_least=5),
)
def tasks(trial):
    return round_trip_and_rate(trial, trial.nothing)


@measure(
    one_node,
    Row("actor call round trip, p50", "ms", at_most=1),
    Row("actor calls per second", at_least=3),
)
def actor_calls(trial):
    actor = actor_class(trial).remote()
    trial.api.get(actor.nothing.remote())
    return round_trip_and_rate(trial, actor.nothing)


@measure(one_node, Row("new actor to first result", "ms", at_most=0.1))
def new_actor(trial):
    """Start seven actors in turn, so that the median is not of a worker started in advance."""
    made = actor_class(trial)

    def first_result_s():
        started = time.perf_counter()
        actor = made.remote()
        trial.api.get(actor.nothing.remote())
        return time.perf_counter() - started

    return [1000 * statistics.median(first_result_s() for _ in range(trial.count(7)))]


@measure(
    one_node,
    Row("group of 8 bundles: create, wait, remove", "ms", at_most=1),
    Row("groups created and removed per second", at_least=5),
)
def groups(trial):
    """Time one group at a time, and then batches of 100 groups of one bundle."""
    batch = trial.count(100)
    single_s = statistics.median(cycle_groups(trial, 1, 8) for _ in range(trial.count(100)))
    batch_s = statistics.median(cycle_groups(trial, batch, 1) for _ in range(trial.count(9)))
    return [1000 * single_s, batch / batch_s]


@measure(
    one_node,
    Row("1,000 tasks of 1 ms and 4 of 1 s, shuffled: all results", "s"),
    Row("200 tasks of 1 ms and 1 of 1 s: the short ones' results", "ms"),
)
def mix(trial):
    """Time a mix of short and long tasks that sleep, submitted at once to two CPUs.

    The first figure is 2.5 s at best. In the second, the long task is the tenth and leaves a CPU
    free: 200 ms at best, and over 1 s if a single short task waits behind it.
    """
    get, long_s = trial.api.get, trial.seconds(LONG_S)
    sleep = trial.api.remote(lambda seconds: time.sleep(seconds))
    get([sleep.remote(SHORT_S) for _ in range(10)])
    burst = [SHORT_S] * trial.count(1000) + [long_s] * 4
    random.Random(trial.round).shuffle(burst)
    total_s = seconds_of(lambda: get([sleep.remote(each) for each in burst]))

    started = time.perf_counter()
    refs = [sleep.remote(SHORT_S) for _ in range(9)]
    long = sleep.remote(long_s)
    get(refs + [sleep.remote(SHORT_S) for _ in range(trial.count(191))])
    short_s = time.perf_counter() - started
    get(long)
    return [total_s, 1000 * short_s]


@measure(one_node, Row("100 MB array: put, get and read", "ms"))
def put_get(trial):
    array = large_array(trial)

    def put_and_read():
        copy = trial.api.get(trial.api.put(array))
        assert copy[::PAGE_BYTES].all()

    return [1000 * median_once_warm(trial, lambda: seconds_of(put_and_read))]


@measure(
    autoscaled,
    Row("zero-CPU head: submit to launch call", "ms", at_most=0.1),
    Row("zero-CPU head: submit to result", "s", at_most=0.25),
)
def launch(trial):
    """Time a task that needs a new node, which each system's provider starts as local processes."""
    launch_s, result_s = [], []
    for number, name in enumerate(trial.node_types):
        share = (phase(trial) + number / len(trial.node_types)) % 1
        time.sleep(trial.seconds(1 + share * AUTOSCALER_PERIOD_S))
        submitted = time.time()
        trial.api.get(trial.nothing.options(resources={name: 1}).remote(), timeout=TIMEOUT_S)
        result_s.append(time.time() - submitted)
        while not (later := [at for at in trial.clusters.launch_times() if at > submitted]):
            time.sleep(0.01)
        launch_s.append(min(later) - submitted)
    return [1000 * statistics.median(launch_s), statistics.median(result_s)]


@measure(
    three_nodes,
    Row("task on another node: round trip, p50", "ms"),
    Row("tasks per second on another node"),
)
def remote_tasks(trial):
    api = trial.api
    node_id = lambda: api.get_runtime_context().get_node_id()  # noqa: E731
    assert api.get(api.remote(node_id).remote()) != node_id()
    return round_trip_and_rate(trial, trial.nothing, share=0.5)


@measure(three_nodes, Row("100 MB array: read by a task on another node", "ms"))
def remote_object(trial):
    """Time from submitting the task to its result. Each array is new, and was put by the driver."""
    array = large_array(trial)
    read = trial.api.remote(lambda copy: bool(copy[::PAGE_BYTES].all()))

    def crossing_s():
        stored, started = trial.api.put(array), time.perf_counter()
        assert trial.api.get(read.remote(stored))
        return time.perf_counter() - started

    return [1000 * median_once_warm(trial, crossing_s)]


@measure(three_nodes, Row("node killed to group placed again", "s", at_most=0.25))
def node_killed(trial):
    """Kill the raylet that holds a group, while another node could take the group."""
    return [seconds_to_move(trial, signal.SIGKILL)]


@measure(three_more_nodes, Row("node frozen to group placed again", "s"))
def node_frozen(trial):
    """Freeze the raylet that holds a group. Like a machine that hangs, it closes no connection."""
    return [seconds_to_move(trial, signal.SIGSTOP)]


@measure(
    four_nodes,
    Row("pipeline of 3 stages over 36 blocks of 8 MB", "s"),
    Row("that pipeline, with one of 3 nodes killed halfway", "s", at_most=0.5),
)
def pipeline(trial):
    """Time a pipeline from its first task to its checked results: undisturbed, and with a kill.

    The kill comes when half of the middle stage has finished. A first run, which is not timed,
    starts every worker and has it import numpy.
    """
    seconds_of_pipeline(trial, victim=None)
    whole_s = seconds_of_pipeline(trial, victim=None)
    time.sleep(trial.seconds(phase(trial) * HEALTH_CHECK_PERIOD_S))
    nodes = trial.api.nodes()
    victim = next(node["NodeID"] for node in nodes if node["Resources"].get("CPU"))
    return [whole_s, seconds_of_pipeline(trial, victim)]


@measure(
    no_cluster,
    Row("planning 1,000 demands on 100 nodes", "ms", at_most=0.1),
    Row("those plans: nodes launched"),
    Row("those plans: price per hour", "USD"),
    Row("those plans: demands left unplaced"),
)
def planning(trial):
    """Return the median time for three seeded problems, and the mean of their plans.

    A small problem goes first, untimed, so that neither planner is timed while it imports.
    """
    from tests.bench.side_by_side.problems import price_per_hour, problem

    plan = trial.load("planner").plan
    plan(problem("warm-up", demands=50, nodes=5))
    sizes = {"demands": trial.count(1000), "nodes": trial.count(100)}
    plans = [plan(problem(seed, **sizes)) for seed in range(trial.count(3))]
    return [
        1000 * statistics.median(each.seconds for each in plans),
        statistics.mean(sum(each.launched.values()) for each in plans),
        statistics.mean(price_per_hour(each.launched) for each in plans),
        statistics.mean(each.unplaced for each in plans),
    ]


@measure(for_a_library, Row("Tune: sweep of 200 short trials", "s", at_most=0.5), needs_wheel=True)
def sweep(trial):
    return [library_measures.sweep_s(trial)]


@measure(for_a_library, Row("Train: fit to the loop's start", "s", at_most=1), needs_wheel=True)
def training_start(trial):
    return [library_measures.training_start_s(trial)]


@measure(
    for_a_library,
    Row("Data: 2 GB of Parquet through tasks and an actor", "s", at_most=1),
    Row("that pipeline again, on 2 GB made in memory", "s"),
    needs_wheel=True,
)
def data_pipeline(trial):
    return library_measures.data_pipelines_s(trial)


def pss_bytes(process):
    import psutil

    try:
        return process.memory_full_info().pss
    except psutil.NoSuchProcess:
        return 0


def actor_class(trial):
    @trial.api.remote(num_cpus=0)
    class Actor:
        def nothing(self):
            pass

    return Actor


def round_trip_and_rate(trial, call, share=1):
    """Time 1,000 empty calls one by one, and then 10,000 that are submitted at once."""
    get, trips, burst = trial.api.get, trial.count(1000 * share), trial.count(10_000 * share)
    trip_s = statistics.median(seconds_of(lambda: get(call.remote())) for _ in range(trips))
    burst_s = seconds_of(lambda: get([call.remote() for _ in range(burst)]))
    return [1000 * trip_s, burst / burst_s]


def cycle_groups(trial, count, bundles):
    """Return the seconds to create groups, wait for each, remove them, and see the last gone.

    A system may answer `remove` before it has done so, which that read shows.
    """
    util, started = trial.api.util, time.perf_counter()
    made = [util.placement_group([{SLOT: 1}] * bundles) for _ in range(count)]
    assert all(group.wait(TIMEOUT_S) for group in made)
    for group in made:
        util.remove_placement_group(group)
    while util.placement_group_table(made[-1])["state"] != "REMOVED":
        pass
    taken_s = time.perf_counter() - started
    assert all(util.placement_group_table(group)["state"] == "REMOVED" for group in made[:-1])
    return taken_s


def large_array(trial):
    import numpy

    return numpy.ones(trial.count(OBJECT_BYTES), numpy.uint8)


def median_once_warm(trial, sample):
    """Return the median of `sample`, without its first results.

    Both stores are several times as fast on pages that they have used and freed. The pause before
    each sample lets the last array be freed.
    """
    samples = []
    for _ in range(trial.count(2) + trial.count(5)):
        time.sleep(trial.seconds(0.3))
        samples.append(sample())
    return statistics.median(samples[trial.count(2) :])


def phase(trial):
    """Return where in a timer's period to begin. The golden ratio spreads the rounds evenly."""
    return trial.round * 0.618 % 1


def seconds_of_pipeline(trial, victim):
    """Run the pipeline with default options. Each task sleeps, as the nodes share two real CPUs."""
    import numpy

    api, stage_s = trial.api, trial.seconds(STAGE_S)
    blocks, length = max(trial.count(PIPELINE_BLOCKS), 6), trial.count(BLOCK_BYTES // 8)

    @api.remote
    def load(number):
        time.sleep(stage_s)
        return numpy.full(length, number)

    @api.remote
    def double(block):
        time.sleep(stage_s)
        return block * 2

    total = api.remote(lambda block: int(block.sum()))
    started = time.perf_counter()
    middle = [double.remote(load.remote(number)) for number in range(blocks)]
    last = [double.remote(block) for block in middle]
    api.wait(middle, num_returns=blocks // 2, fetch_local=False, timeout=TIMEOUT_S)
    if victim:
        os.kill(trial.raylet_pids[victim], signal.SIGKILL)
    del middle
    totals = api.get([total.remote(block) for block in last], timeout=TIMEOUT_S)
    assert totals == [4 * number * length for number in range(blocks)]
    return time.perf_counter() - started


def seconds_to_move(trial, signal_number):
    util = trial.api.util
    group = util.placement_group([{SLOT: 1}])
    assert group.wait(TIMEOUT_S)

    def holder():
        row = util.placement_group_table(group)
        return row["bundles_to_node_id"][0] if row["state"] == "CREATED" else None

    time.sleep(trial.seconds(phase(trial) * HEALTH_CHECK_PERIOD_S))
    lost, started = holder(), time.perf_counter()
    os.kill(trial.raylet_pids[lost], signal_number)
    while holder() in (lost, None):
        time.sleep(0.01)
    return time.perf_counter() - started
