"""Tests that no stream of smaller work starves a demand, and no DEADLOCK is false."""

import random

import pytest

from roost.core.model.errors import Refused
from roost.core.model.quantities import ONE
from roost.core.model.shapes import Shape
from roost.core.model.spec import ClusterSpec, NodeType
from roost.internal.calls_pb2 import Call
from roost.internal.types_pb2 import JobSpec
from tests.virtual.cluster import VirtualCluster


def fixed_cluster(nodes):
    offer = {"CPU": 4 * ONE, "GPU": 2 * ONE}
    worker = NodeType("w", offer, min_workers=nodes, max_workers=nodes)
    cluster = VirtualCluster(ClusterSpec("c", "head", (NodeType("head", {}), worker), nodes))
    cluster.wait(10)
    return cluster


@pytest.mark.parametrize("seed", range(12))
def test_a_large_demand_runs_however_smaller_work_keeps_coming(seed):
    pick = random.Random(seed)
    nodes, longest_s = pick.randint(1, 3), pick.choice([3, 10, 45])
    cluster, small = fixed_cluster(nodes), [{"CPU": 1}, {"CPU": 0.5, "GPU": 0.4}, {"CPU": 2}]
    cluster.job("main", pick.choice([None, {"CPU": 4 * nodes}, {"CPU": 4 * nodes, "GPU": 6}]))
    ends = {}
    for second in range(12 * longest_s + 40):
        if second == longest_s:
            cluster.group("large", [{"CPU": 4, "GPU": 2}] * pick.randint(1, nodes))
        if len(cluster.state.queues) < 4:
            kind, takes = pick.randrange(3), pick.randint(1, longest_s)
            cluster.tasks(f"tasks{kind}", small[kind], count=8, takes=takes, steady=True)
            # Those that are older than the group are served before it, so there are few.
            if second > longest_s - 3:
                cluster.actor(f"actor{second}", pick.choice(small))
        for actor in list(cluster.state.actors.live.values()):
            if actor.leases and second >= ends.setdefault(actor.id, second + longest_s):
                cluster.kill(actor.id)
        cluster.wait(1)
        if second >= longest_s and not cluster.state.groups["large"].unmet:
            return
    pytest.fail(f"it still waits: {cluster.why('large')}")


@pytest.mark.parametrize("seed", range(20))
def test_deadlock_is_said_just_when_letting_all_other_work_end_does_not_help(seed):
    pick = random.Random(seed)
    cluster, holders = fixed_cluster(2), [f"holder{n}" for n in range(4)]
    for name in holders:
        cluster.actor(name, {"GPU": 1})
    cluster.actor("wanted", {"GPU": pick.choice([1, 2])})
    cluster.settle()
    waits = {name: pick.choice([None, "wanted", "wanted", *holders]) for name in holders}
    for name, other in waits.items():
        cluster.block(name, [other] if other else [])
    cluster.settle()
    said = cluster.why("wanted")[0].reason
    for _ in holders:
        for name, other in waits.items():
            if other is None or (other != "wanted" and other not in cluster.state.actors.live):
                cluster.kill(name)
    cluster.settle()
    assert (said == "DEADLOCK") == bool(cluster.state.actors["wanted"].unmet)


def test_older_demands_that_no_hold_can_help_do_not_hide_a_starved_group():
    cluster = fixed_cluster(1)
    cluster.actor("lasting", {"GPU": 2})
    for number in range(1, 21):
        cluster.actor(f"waiting{number}", {"GPU": number / 100})
    cluster.tasks("small", {"CPU": 1}, count=1000, takes=2, steady=True)
    cluster.wait(1)
    cluster.group("large", [{"CPU": 4}])
    cluster.wait(10)
    assert not cluster.state.groups["large"].unmet


@pytest.mark.parametrize("takes", [1, 10**6])
def test_a_hold_under_a_cap_does_not_come_and_go_while_launches_fail(takes):
    worker = NodeType("w", {"CPU": 4 * ONE, "GPU": ONE}, max_workers=1)
    head = NodeType("head", {"CPU": 2 * ONE})
    cluster = VirtualCluster(ClusterSpec("c", "head", (head, worker), 1))
    cluster.provider.refuses = {"w": "sold out"}
    cluster.job("main", {"CPU": 4})
    cluster.tasks("small", {"CPU": 1}, count=1000, takes=takes)
    cluster.settle()
    cluster.actor("trainer", {"CPU": 2, "GPU": 1})
    cluster.wait(30)
    assert sum(e.hold_started.id == "trainer" for b in cluster.log for e in b.events) <= 30 // 5


def test_what_is_larger_than_a_cap_is_refused_by_name():
    cluster = fixed_cluster(1)
    cluster.job("capped", {"GPU": 0, "CPU": 3})
    with pytest.raises(Refused, match=r"JOB_LIMIT: it needs 0\.5 of GPU.* allow 0"):
        cluster.actor("a", {"GPU": 0.5}, job="capped")
    with pytest.raises(Refused, match="it needs 4 of CPU"):
        cluster.group("g", [{"CPU": 2}] * 2, job="capped")


@pytest.mark.parametrize("name", ["gpu", "GPUs", "Memory"])
def test_a_cap_under_a_misspelt_name_is_refused(name):
    cluster = fixed_cluster(1)
    with pytest.raises(Refused, match=f"names '{name}', which no node has: is (GPU|memory) meant"):
        cluster.job("capped", {name: 1})
    cluster.job("other", {"licence": 1, "TPU": 0})


def test_a_command_that_fills_its_own_cap_is_not_waited_for():
    cluster, cpu = fixed_cluster(1), Shape.parse({"CPU": 1})
    spec = JobSpec(id="job", command=["train"], shape=cpu.to_proto(), max_resources={"CPU": ONE})
    cluster.turn(Call(start_job=spec))
    cluster.tasks("child", {"CPU": 1}, job="job")
    cluster.settle()
    assert cluster.why("child")[0].fix.startswith("Submit the command with fewer resources")


def test_a_cap_ends_with_the_job_that_set_it():
    cluster = fixed_cluster(1)
    cluster.job("capped", {"CPU": 1})
    for name in ("first", "second"):
        cluster.actor(name, {"CPU": 1}, job="capped", detached=True)
    cluster.settle()
    assert [(each.name, each.reason) for each in cluster.why()] == [("second", "JOB_LIMIT")]
    cluster.exit("capped")
    cluster.settle()
    assert not cluster.why()


def test_the_head_is_not_drained():
    with pytest.raises(Refused, match="roost down"):
        fixed_cluster(1).drain("head")
