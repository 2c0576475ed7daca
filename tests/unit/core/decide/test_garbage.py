"""Tests that seeded garbage never makes `decide` raise, which would stop leader after leader."""

import os
import random

import pytest
from google.protobuf.descriptor import FieldDescriptor as Field

from roost.core.autoscale.propose import propose
from roost.core.decide import Tick, decide, demand_limits, review
from roost.core.fold import apply_batch
from roost.core.model.errors import InvalidInput, Refused
from roost.core.model.quantities import ONE
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.snapshot import capture, restore
from roost.core.views.answers import StateReader
from roost.internal.calls_pb2 import Call
from roost.internal.events_pb2 import Batch
from roost.internal.reports_pb2 import AutoscalerReport, Proposal, Report
from roost.internal.types_pb2 import ActorSpec, GroupSpec, JobSpec, Shape, TaskClass
from tests.virtual import invariants
from tests.virtual.cluster import VirtualCluster

SEEDS = range(*map(int, os.environ.get("GARBAGE_SEEDS", "0:25").split(":")))
STEPS = 60
WORDS = ("", "x" * 300, "\0", "é\n", "CPU", "GPU", "memory", "w", "head", "PACK", "in(", "!a", "a")
SMALL = (0, 0, 1, 1, 2, 3, 5, 9, ONE // 2, ONE, ONE, 2 * ONE)
EDGES = {
    Field.CPPTYPE_INT32: (-1, -2, -(2**31), 2**31 - 1),
    Field.CPPTYPE_UINT32: (2**32 - 1,),
    Field.CPPTYPE_INT64: (-1, -(2**63), 2**63 - 1, 2**47),
    Field.CPPTYPE_UINT64: (2**64 - 1, 2**47),
}


def busy_cluster():
    head = NodeType("head", {"CPU": 2 * ONE})
    worker = NodeType("w", {"CPU": 2 * ONE, "GPU": ONE}, max_workers=6)
    cluster = VirtualCluster(ClusterSpec("c", "head", (head, worker), 6))
    cluster.group("placed", [{"CPU": 1}, {"GPU": 1}])
    cluster.actor("inside", {"CPU": 1}, inside="placed", restarts=1)
    cluster.tasks("running", {"CPU": 1}, count=2)
    cluster.wait(6)
    cluster.group("gang", [{"CPU": 2}] * 2, "STRICT_SPREAD")
    cluster.tasks("queued", {"GPU": 0.5}, count=3, job="other")
    return cluster


class Garbler:
    """Changes a few fields of a sound message, often to ids that mean something else."""

    def __init__(self, seed, state):
        self.random, self._state = random.Random(seed), state

    def garble(self, message):
        for _ in range(self.random.choice((1, 1, 2, 4))):
            self._change(message)
        return message

    def _change(self, message):
        used = [field for field, _ in message.ListFields()]
        field = self.random.choice([*message.DESCRIPTOR.fields, *used * 3])
        value = getattr(message, field.name)
        if self.random.random() < 0.05:
            message.ClearField(field.name)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            key, item = field.message_type.fields
            value[self._scalar(key)] = self._scalar(item)
        elif field.is_repeated and value and self.random.random() < 0.15:
            value.append(self.random.choice(value))
        elif field.is_repeated and field.message_type:
            reuse = value and self.random.random() < 0.8
            self._change(self.random.choice(value) if reuse else value.add())
        elif field.message_type:
            self._change(value)
        elif field.is_repeated:
            value.append(self._scalar(field))
        else:
            setattr(message, field.name, self._scalar(field))

    def _scalar(self, field):
        if field.cpp_type == Field.CPPTYPE_BOOL:
            return self.random.random() < 0.5
        if field.type == Field.TYPE_BYTES:
            return b"\xff"
        if field.type == Field.TYPE_STRING:
            return self.random.choice(self.random.choice((WORDS, self._ids())))
        edges = EDGES.get(field.cpp_type, SMALL)
        return self.random.choice(self.random.choice((SMALL, SMALL, edges)))

    def _ids(self):
        state = self._state
        tables = state.nodes, state.instances, state.jobs, state.actors, state.groups
        return [*state.backlogs, *state.floors, *(id for t in tables for id in (*t.live, *t.past))]


def calls(cluster, id):
    shape = Shape(amounts={"CPU": ONE})
    return [
        Call(),
        Call(start_job=JobSpec(id=id, command=["true"], shape=shape)),
        Call(create_actor=ActorSpec(id=id, job_id="main", home_id="head", shape=shape)),
        Call(create_group=GroupSpec(id=id, job_id="main", bundles=[shape] * 2, strategy="PACK")),
        Call(request_resources={"job_id": "main", "shapes": [{"shape": shape, "count": 2}]}),
        Call(apply_spec=cluster.state.spec.to_proto()),
        Call(drain_node={"id": "w-1"}),
    ]


def node_reports(cluster, id):
    return [raylet.report() for raylet in cluster.raylets.values()]


def joinings(cluster, id):
    launched = cluster.state.instances.live.values()
    infos = [{"instance_id": i.id, "resources": i.node_type.resources} for i in launched] or [{}]
    return [Report(node={"number": 1, "info": {"id": id} | info}) for info in infos]


def proposals(cluster, id):
    proposal = propose(cluster.state, cluster.now_ms, [])[0] or Proposal()
    proposal.sequence = cluster.state.sequence
    for instance in cluster.state.instances.live.values():
        proposal.purposes.add(instance_id=instance.id, earmarks=instance.earmarks)
    return [Report(autoscaler=AutoscalerReport(proposal=proposal))]


@pytest.mark.parametrize("seed", SEEDS)
def test_garbage_stops_nothing(seed):
    cluster = busy_cluster()
    state, garbler = cluster.state, Garbler(seed, cluster.state)
    for step in range(STEPS):
        cluster.now_ms += 100
        choose = garbler.random.choice
        sound = choose(choose((calls, node_reports, joinings, proposals))(cluster, f"new-{step}"))
        garbage = garbler.garble(type(sound).FromString(sound.SerializeToString()))
        store(cluster, decide(state, [garbage, Tick()], cluster.now_ms))
        store(cluster, review(state, cluster.now_ms))
        if isinstance(garbage, Call):
            answer(StateReader(state, cluster.now_ms), garbage)
    StateReader(state, cluster.now_ms).status()
    assert cluster.followed == state == restore(capture(state))


def store(cluster, decision):
    if decision.wording_fault:
        raise decision.wording_fault
    state = cluster.state
    if decision.events:
        batch = Batch(sequence=state.sequence, time_ms=state.time_ms, events=decision.events)
        apply_batch(cluster.followed, Batch.FromString(batch.SerializeToString()))
        invariants.check(state, batch)


def answer(reader, call):
    try:
        return reader.answer(call)
    except (Refused, InvalidInput) as refusal:
        return refusal


def test_a_malformed_report_has_no_effect():
    cluster = busy_cluster()
    cluster.settle()
    purpose = {"instance_id": "w-1", "earmarks": [{"demand_id": "gang", "bundles": [2]}]}
    cases = {
        "neither a node nor": Report(),
        "node id of 0 char": Report(node={}),
        "node id of 999 char": Report(node={"info": {"id": "n" * 999}}),
        "number is": Report(node={"info": {"id": "head"}, "number": 2**64 - 1}),
        "offers more than": Report(node={"info": {"id": "n", "resources": {"CPU": 2**63 - 1}}}),
        "bundle 2 of gang": Report(autoscaler={"proposal": {"purposes": [purpose]}}),
    }
    decision = decide(cluster.state, list(cases.values()), cluster.now_ms)
    assert not decision.events
    for position, words in enumerate(cases):
        assert words in decision.refusals[position].message


def test_what_a_user_got_wrong_is_refused_alone():
    cluster = busy_cluster()
    cluster.settle()
    report = cluster.raylets["head"].report()
    report.node.drivers.append("j" * 999)
    report.node.hosted.add(awaited={"demand_ids": [""]})
    for id, wrong in {"job": TaskClass(), "shape": TaskClass(job_id="main")}.items():
        wrong.shape.selector["zone"] = "!"
        report.node.backlogs.add(id=id, task_class=wrong, wanted=1)
    joining = Report(node={"info": {"id": "n", "labels": {"a b": "c"}}})
    decision = decide(cluster.state, [report, joining], cluster.now_ms)
    assert not decision.refusals
    assert cluster.state.leader_local.nodes["head"].number == report.node.number
    for words in ("JOB_UNKNOWN", "the selector for label zone", "is not a label"):
        assert words in str(decision.notices)


def test_a_job_may_have_only_so_much_waiting(monkeypatch):
    monkeypatch.setattr(demand_limits, "MAX_PENDING", 3)
    cluster = VirtualCluster(ClusterSpec("c", "head", (NodeType("head", {"CPU": 9 * ONE}),), 0))
    for number in range(5):
        cluster.actor(f"runs-{number}", {"CPU": 1})
    cluster.actor("a", {"GPU": 1})
    cluster.group("g", [{"GPU": 1}])
    cluster.tasks("t", {"GPU": 1}, count=1000)
    cluster.settle()
    for more in (cluster.actor, lambda name, needs: cluster.group(name, [needs])):
        with pytest.raises(Refused, match="of job main are waiting already") as raised:
            more("more", {"GPU": 1})
        assert raised.value.code == "RESOURCE_EXHAUSTED"
    cluster.tasks("another-class", {"GPU": 2})
    cluster.settle()
    assert set(cluster.state.backlogs) == {"t"}
    cluster.actor("of-another-job", {"GPU": 1}, job="other")
    cluster.kill("a")
    cluster.actor("more", {"GPU": 1})
    for number in range(3):
        cluster.actor(f"detached-{number}", {"GPU": 1}, job="other", detached=True)
    with pytest.raises(Refused, match="submitted jobs, detached actors and detached groups"):
        cluster.turn(Call(start_job=JobSpec(id="j", command=["true"])))
