"""The faults that a chaos run draws from.

Each is a function of the rig and a random generator. All undo themselves, except those that set the
clock.
"""

import signal
import time

from roost.internal.causes_pb2 import Cause
from tests.chaos.checks import after_fault, until
from tests.support.control_client import shape

# By name: the fault's function, and its weight in the draw. Slow faults have low weights.
FAULTS = {}
# Longer than the 10 s after which a service gives up on a Redis command.
_LONG_REDIS_PAUSE_S = 10.5
# How far the clock is moved. The longest jump exceeds every timeout, and the time for which history
# is kept.
_JUMPS_S = (10, 3600, 30 * 86_400)


def fault(weight):
    """Register the decorated function in FAULTS."""

    def register(function):
        FAULTS[function.__name__] = function, weight
        return function

    return register


def _briefly(chance):
    """Sleep for less than any of the cluster's timeouts."""
    time.sleep(chance.uniform(0.2, 1.0))


def _node(rig, chance, head=False):
    def alive():
        return [n for n in rig.status().nodes if n.state == "ALIVE" and n.head == head]

    return chance.choice(until(alive))


def _worker(rig, chance):
    def alive():
        own = {process.pid for process in rig.cluster.processes()}
        return [
            note["pid"] for _, note in sorted(rig.journal["worker"].items()) if note["pid"] in own
        ]

    return chance.choice(until(alive))


def _lose_drivers(rig):
    """Allow the drivers to end, as they do with the head."""
    for driver in rig.drivers:
        driver.may_end = True


@fault(8)
def kill_leader(rig, chance):
    rig.service("gcs")
    rig.signal(rig.service("gcs", leader=True), signal.SIGKILL)


@fault(5)
def pause_leader(rig, chance):
    with rig.paused(rig.service("gcs", leader=True)):
        _briefly(chance)


@fault(8)
def pause_leader_until_replaced(rig, chance):
    rig.service("gcs")
    leader, epoch = rig.service("gcs", leader=True), rig.witness.epoch()
    with rig.paused(leader):
        until(lambda: rig.witness.epoch() > epoch)
        rig.witness.note_fence()
        time.sleep(chance.uniform(0, 0.5))


@fault(4)
def kill_standby(rig, chance):
    rig.signal(rig.service("gcs"), signal.SIGKILL)


@fault(3)
def pause_standby(rig, chance):
    with rig.paused(rig.service("gcs")):
        time.sleep(chance.uniform(0.2, 3))


@fault(1)
def kill_both_gcs(rig, chance):
    for process in rig.running("roost_gcs"):
        rig.signal(process.pid, signal.SIGKILL)


@fault(6)
def kill_raylet(rig, chance):
    rig.signal(_node(rig, chance).pid, signal.SIGKILL)


@fault(5)
def pause_raylet(rig, chance):
    with rig.paused(_node(rig, chance, head=chance.random() < 0.4).pid):
        _briefly(chance)


@fault(2)
def pause_raylet_until_dead(rig, chance):
    node = _node(rig, chance)
    with rig.paused(node.pid):
        until(lambda: node.id not in rig.witness.current().nodes.live)


@fault(2)
def kill_head(rig, chance):
    _lose_drivers(rig)
    rig.signal(_node(rig, chance, head=True).pid, signal.SIGKILL)


@fault(1)
def pause_head_until_dead(rig, chance):
    _lose_drivers(rig)
    node = _node(rig, chance, head=True)
    with rig.paused(node.pid):
        until(lambda: node.id not in rig.witness.current().nodes.live)
    until(lambda: all(driver.process.poll() is not None for driver in rig.drivers))


@fault(9)
def kill_worker(rig, chance):
    rig.signal(_worker(rig, chance), signal.SIGKILL)


@fault(4)
def pause_worker(rig, chance):
    with rig.paused(_worker(rig, chance)):
        time.sleep(chance.choice([0.3, 0.6, 1, 1, 6]))


@fault(5)
def kill_autoscaler(rig, chance):
    """Kill the autoscaler, and check that its successor adopts the instances."""
    # An earlier fault may have left one that is stopping.
    running = {id for id, i in rig.witness.current().instances.live.items() if i.state == "RUNNING"}
    steady = {(id, pid) for id, pid in rig.instances() if id in running and id.startswith("gpu")}
    rig.signal(old := rig.service("autoscaler"), signal.SIGKILL)
    until(lambda: rig.service("autoscaler") != old)
    # A successor is listed before it has acted.
    after_fault(rig)
    assert steady <= set(rig.instances())


@fault(3)
def pause_autoscaler(rig, chance):
    with rig.paused(rig.service("autoscaler")):
        _briefly(chance)


@fault(1)
def pause_autoscaler_until_missed(rig, chance):
    with rig.paused(rig.service("autoscaler")):
        until(lambda: not rig.witness.current().autoscaler_up)


@fault(1)
def second_autoscaler(rig, chance):
    """Run two autoscalers, and check that they replace a dead node only once.

    The second is then paused during a launch, and must not end that instance when it resumes.
    """

    def replace_a_node():
        old = chance.choice([n for n in rig.control.workers() if n.type == "gpu"])
        rig.signal(old.pid, signal.SIGKILL)
        until(lambda: old.id not in (nodes := gpu_nodes()) and len(nodes) == 2)

    def gpu_nodes():
        return {
            id for id, n in rig.witness.current().nodes.live.items() if n.info.node_type == "gpu"
        }

    until(lambda: len(gpu_nodes()) == 2)
    failed_launches = rig.witness.events["type_backed_off"]
    with rig.two_autoscalers() as second:
        replace_a_node()
        with rig.paused(second):
            replace_a_node()
            nodes = gpu_nodes()
        # More than the caps allow, for both to propose.
        rig.control.RequestResources(shapes=[{"shape": shape(burst=1), "count": 10}])
        until(
            lambda: (
                len(rig.witness.current().nodes.live) == 1 + rig.witness.current().spec.max_workers
            )
        )
        rig.control.RequestResources()
    assert gpu_nodes() == nodes
    assert rig.witness.events["type_backed_off"] == failed_launches


@fault(5)
def kill_driver(rig, chance):
    driver = chance.choice(rig.drivers)
    driver.may_end = True
    rig.signal(driver.process.pid, signal.SIGKILL)


@fault(3)
def pause_driver(rig, chance):
    with rig.paused(chance.choice(rig.drivers).process.pid):
        time.sleep(chance.choice([0.3, 0.6, 1, 1, 6]))


@fault(7)
def kill_redis(rig, chance):
    rig.redis.kill()
    time.sleep(chance.choice([0, 0, 0.3, 1, 2]))
    rig.redis.start()


@fault(4)
def pause_redis(rig, chance):
    with rig.paused(rig.redis.process.pid):
        time.sleep(chance.uniform(0.2, 3))


@fault(1)
def pause_redis_past_timeouts(rig, chance):
    with rig.paused(rig.redis.process.pid):
        time.sleep(_LONG_REDIS_PAUSE_S)


@fault(4)
def fill_redis(rig, chance):
    with rig.redis.full():
        time.sleep(chance.uniform(0.3, 2.5))


@fault(7)
def cut_redis(rig, chance):
    rig.to_redis.loses_replies = True
    time.sleep(chance.uniform(0, 0.5))
    rig.to_redis.cut()
    time.sleep(chance.choice([0, 0.3, 1]))
    rig.to_redis.mend()


@fault(3)
def cut_leader_off_redis(rig, chance):
    rig.service("gcs")
    leader, epoch = rig.service("gcs", leader=True), rig.witness.epoch()
    rig.to_redis.cut(leader)
    until(lambda: rig.witness.epoch() > epoch)
    rig.witness.note_fence()
    rig.to_redis.mend()


@fault(2)
def cut_raylet_off_redis(rig, chance):
    """Cut one raylet off Redis until it is declared dead.

    Its peers still reach it, so its actors still answer while they are restarted elsewhere.
    """
    node = _node(rig, chance)
    rig.to_redis.cut(node.pid)
    until(lambda: node.id not in rig.witness.current().nodes.live)
    _briefly(chance)
    rig.to_redis.mend()


@fault(4)
def delay_redis(rig, chance):
    rig.to_redis.delay_s = chance.choice([0.02, 0.1, 0.4, 0.9])
    time.sleep(1.5)
    rig.to_redis.mend()


@fault(6)
def kill_several(rig, chance):
    """Kill three processes, each while the cluster is recovering from the one before."""
    pids = [rig.service("gcs", leader=True), rig.service("autoscaler"), _worker(rig, chance)]
    pids += [_node(rig, chance).pid, rig.redis.process.pid]
    for pid in chance.sample(pids, 3):
        if pid == rig.redis.process.pid:
            kill_redis(rig, chance)
        else:
            rig.signal(pid, signal.SIGKILL)
        time.sleep(chance.uniform(0, 0.6))


@fault(2)
def cut_node_off_from_peers(rig, chance):
    """Drop the packets to a node that hosts an actor, and check that it is declared dead.

    The node still reports to the GCS, so only its peers' failing calls to that actor show the
    fault.
    """

    def called():
        state = rig.witness.current()
        actors = (actor for actor in state.actors.live.values() if actor.state == "ALIVE")
        hosts = {state.leases[id].node_id for actor in actors for id in actor.leases}
        return [node for node in rig.control.workers() if node.id in hosts]

    node, head = chance.choice(until(called)), _node(rig, chance, head=True)
    rig.tampering.cut_off(node)
    until(lambda: node.id not in rig.witness.current().nodes.live)
    nodes = rig.witness.current().nodes
    cause = nodes[node.id].cause
    assert cause.code in (Cause.UNREACHABLE, Cause.CUT_OFF), cause
    assert head.id in nodes.live


def _move_clock(rig, chance, by_s):
    """Move one service's wall clock, or all, and check that no timeout fires or is delayed."""
    leader, before = rig.service("gcs", leader=True), rig.witness.current()
    began_s, began_ms, failures = time.monotonic(), before.time_ms, _timeouts(rig)
    pid = chance.choice([None, None, None, leader, rig.service("autoscaler")])
    rig.tampering.set_clock(rig.tampering.offset_s + by_s, pid)
    after_fault(rig)
    assert _timeouts(rig) == failures
    chance.choice([kill_leader, pause_raylet_until_dead])(rig, chance)
    after_fault(rig)
    passed_s = (rig.witness.current().time_ms - began_ms) / 1000
    assert abs(passed_s - (time.monotonic() - began_s)) < min(_JUMPS_S) / 2, passed_s


def _timeouts(rig):
    rig.witness.current()
    return rig.witness.events["type_backed_off"], rig.witness.events["autoscaler_changed"]


@fault(2)
def set_clock_back(rig, chance):
    _move_clock(rig, chance, -chance.choice(_JUMPS_S))


@fault(2)
def set_clock_forward(rig, chance):
    _move_clock(rig, chance, chance.choice(_JUMPS_S))


@fault(5)
def cut_remote_driver(rig, chance):
    """Drop the remote driver's link for less than its grace period, which it must outlive.

    Replies are lost first, so the driver cannot know which of its calls have arrived.
    """
    rig.to_head.loses_replies = True
    rig.ask_for_a_round()
    time.sleep(chance.uniform(0, 0.4))
    rig.to_head.cut()
    time.sleep(chance.choice([0, 0, 0.3, 1, 4]))
    rig.to_head.mend()


@fault(3)
def delay_remote_driver(rig, chance):
    rig.to_head.delay_s = chance.choice([0.02, 0.1, 0.5])
    time.sleep(1)
    rig.to_head.mend()
