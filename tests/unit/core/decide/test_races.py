"""Tests the rules that close races between reports, calls and the log."""

import pytest

from roost.core.autoscale.propose import propose
from roost.core.decide import Tick
from roost.core.fit import group_search
from roost.core.fold.table import HANDLERS
from roost.core.model.errors import Refused
from roost.core.model.quantities import ONE
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.views.answers import StateReader
from roost.core.views.descriptions import describe
from roost.internal import reports_pb2 as reports
from roost.internal.calls_pb2 import Call
from roost.internal.causes_pb2 import Cause
from roost.internal.events_pb2 import Event
from roost.internal.reports_pb2 import AutoscalerReport, Launch, Proposal, Purpose, Report
from roost.internal.types_pb2 import ActorSpec, JobSpec
from tests.virtual.cluster import VirtualCluster


def cluster_of(head_cpus=1, max_workers=2):
    head = NodeType("head", {"CPU": head_cpus * ONE})
    worker = NodeType("w", {"CPU": 2 * ONE}, max_workers=max_workers)
    return VirtualCluster(ClusterSpec("c", "head", (head, worker), max_workers))


def proposing(proposal):
    return Report(autoscaler=AutoscalerReport(proposal=proposal))


def test_the_fold_knows_every_kind_of_event():
    kinds = Event.DESCRIPTOR.oneofs_by_name["kind"].fields
    assert set(HANDLERS) == {field.name for field in kinds}
    for field in kinds:
        assert describe(Event(**{field.name: {}})).kind == field.name


def test_a_report_says_nothing_about_later_grants():
    cluster = cluster_of()
    cluster.job("main")
    cluster.settle()
    before_the_backlog = cluster.head.report()
    tasks = cluster.tasks("work", {"CPU": 1})
    cluster.settle()
    leases = set(tasks.running)
    # A new leader reads the stored reports again, and has forgotten their numbers.
    cluster.restart_gcs()
    cluster.turn(before_the_backlog)
    cluster.settle()
    assert set(tasks.running) == set(cluster.state.leases) == leases != set()


def test_a_report_from_before_a_driver_attached_does_not_end_its_job():
    cluster = cluster_of()
    on_its_way = cluster.head.report()
    cluster.job("main")
    cluster.turn(on_its_way)
    assert "main" in cluster.state.jobs.live


def test_a_blocked_task_lends_its_cpu_and_takes_it_back_at_once():
    cluster = cluster_of(max_workers=0)
    parent = cluster.tasks("parent", {"CPU": 1})
    cluster.settle()
    (lease,) = parent.running
    cluster.head.hosted[lease] = reports.LEASE_PHASE_BLOCKED
    child = cluster.tasks("child", {"CPU": 0.5}, count=3, takes=5)
    cluster.settle()
    assert len(child.running) == 2
    cluster.head.hosted[lease] = reports.LEASE_PHASE_RUNNING
    cluster.settle()
    assert cluster.state.nodes.live["head"].resources.amounts == {"CPU": -ONE}
    assert [(w.name, w.reason) for w in cluster.why()] == [("child", "BUSY")]


def test_a_repeated_call_has_one_effect():
    cluster = cluster_of()
    for _ in range(2):
        cluster.group("g", [{"CPU": 1}])
        cluster.actor("a", {}, inside="g")
        cluster.turn(Call(start_job=JobSpec(id="j", command=["true"])))
    kinds = [event.WhichOneof("kind") for batch in cluster.log for event in batch.events]
    assert [kinds.count(kind) for kind in ("group_created", "actor_created")] == [1, 1]
    assert set(cluster.state.jobs.live) == {"main", "j"}
    with pytest.raises(Refused, match="belongs to a different job"):
        cluster.turn(Call(start_job=JobSpec(id="j", command=["false"])))


def test_a_repeated_proposal_launches_once():
    cluster = cluster_of(head_cpus=0)
    cluster.tasks("work", {"CPU": 2})
    cluster.settle()
    report = proposing(propose(cluster.followed, 0).proposal)
    cluster.turn(report, report)
    cluster.turn(report)
    assert list(cluster.state.instances.live) == ["w-1"]


def test_no_proposal_passes_a_cap_or_outlives_its_demand():
    cluster = cluster_of(head_cpus=0)
    cluster.tasks("work", {"CPU": 2})
    cluster.settle()
    stale = propose(cluster.followed, 0).proposal
    cluster.exit()
    cluster.settle()
    cluster.turn(proposing(stale))
    assert not cluster.state.instances.live
    greedy = [Launch(node_type=name, hosts=[Purpose()]) for name in ["unknown", "head", *"wwww"]]
    cluster.turn(proposing(Proposal(sequence=cluster.state.sequence, launches=greedy)))
    assert list(cluster.state.instances.live) == ["w-1", "w-2"]


def test_a_drain_is_refused_if_work_arrived_after_the_plan():
    cluster = cluster_of(head_cpus=0)
    cluster.tasks("first", {"CPU": 2}, takes=1)
    cluster.wait(15)
    drain = propose(cluster.followed, 10**6).proposal
    assert drain.drains == ["w-1"]
    cluster.actor("late", {"CPU": 1})
    cluster.turn(proposing(drain))
    assert cluster.state.nodes.live["w-1"].state == "ALIVE"


def test_the_leaders_own_absence_is_not_the_nodes_silence():
    cluster = cluster_of()
    cluster.wait(2)
    cluster.now_ms += 60_000
    cluster.turn(Tick())
    assert "head" in cluster.state.nodes.live


def test_a_node_declared_dead_is_told_so_and_cannot_return_under_its_id():
    cluster = cluster_of()
    zombie = cluster.join("extra", {"CPU": ONE})
    cluster.settle()
    zombie.cut_off = True
    cluster.wait(7)
    zombie.inbox.clear()
    cluster.turn(zombie.report())
    (notice,) = zombie.inbox.pop().notices
    assert (notice.node.state, notice.node.cause.code) == ("DEAD", Cause.SILENT)
    assert list(cluster.state.nodes.live) == ["head"]


def test_tasks_in_a_removed_group_are_refused():
    cluster = cluster_of()
    cluster.group("g", [{"CPU": 1}])
    queued = cluster.tasks("queued", {"CPU": 1}, count=3, inside="g")
    cluster.settle()
    cluster.remove("g")
    late = cluster.tasks("late", {"CPU": 0.5}, inside="g")
    cluster.settle()
    assert queued.refusal == late.refusal == "group g was removed"
    assert not cluster.state.leases


def test_a_detached_actor_outlives_its_job_and_owns_its_own_work():
    cluster = cluster_of(head_cpus=2)
    cluster.actor("keeper", {"CPU": 1}, detached=True)
    cluster.group("its_group", [{"CPU": 1}], job="keeper")
    cluster.exit()
    cluster.settle()
    assert list(cluster.state.groups.live) == ["its_group"]
    cluster.kill("keeper")
    cluster.settle()
    assert not (cluster.state.groups.live or cluster.state.jobs.live or cluster.state.leases)


def test_a_search_that_gives_up_says_so(monkeypatch):
    monkeypatch.setattr(group_search.search, "__defaults__", (group_search.NO_LAUNCHES, 10))
    cluster = cluster_of(head_cpus=10, max_workers=0)
    cluster.join("extra", {"CPU": 10 * ONE})
    cluster.group("g", [{"CPU": cpus} for cpus in (5, 4, 3, 3, 3, 2)])
    assert [(w.reason, w.outlook) for w in cluster.why()] == [("SEARCH_LIMIT", "stuck")]


def test_a_raylet_that_starts_again_at_an_address_ends_its_old_node():
    cluster = cluster_of()
    for id in ("old", "new"):
        cluster.join(id, {"CPU": ONE}, address="127.0.0.1:7000")
    assert list(cluster.state.nodes.live) == ["head", "new"]
    assert cluster.state.nodes["old"].cause.code == Cause.RAYLET_RESTARTED


def test_only_a_head_may_join_with_other_versions():
    cluster = cluster_of()
    cluster.join("worker", {"CPU": ONE}, versions="newer")
    cluster.join("upgraded", {"CPU": ONE}, versions="newer", head=True)
    assert list(cluster.state.nodes.live) == ["head", "upgraded"]


def test_a_raylet_of_protocol_1_finds_why_it_is_refused_in_the_field_that_it_prints():
    cluster = cluster_of()
    worker = cluster.join("worker", {"CPU": ONE}, versions="older")
    worker.inbox.clear()
    cluster.turn(worker.report())
    (notice,) = worker.inbox.pop().notices
    fields = {field.number: value for field, value in notice.node.ListFields()}
    assert fields[3].startswith("it runs older, and the head runs")


def test_a_detached_actor_does_not_wait_for_inputs_that_died_with_its_home():
    cluster = cluster_of()
    cluster.join("home", {})
    spec = ActorSpec(id="a", job_id=cluster.job("main"), home_id="home", detached=True)
    spec.awaits_inputs = True
    cluster.turn(Call(create_actor=spec))
    cluster.crash("home")
    cluster.wait(8)
    assert cluster.state.actors.past["a"].cause.code == Cause.OWNER_LOST


def test_an_actor_gives_up_a_restart_for_a_lost_input_at_no_cost():
    cluster = cluster_of(head_cpus=2)
    cluster.actor("a", {"CPU": 1}, restarts=2)
    cluster.settle()
    actor = cluster.state.actors.live["a"]
    cluster.call(unschedule_actor="a")
    assert (actor.state, actor.awaits_inputs) == ("ALIVE", False)

    def restart():
        cluster.turn(Call(kill_actor={"id": "a", "restart_incarnation": actor.incarnation}))

    restart()
    assert actor.state == "STARTING"
    cluster.turn(Call(unschedule_actor="a"))
    cluster.wait(3)
    assert (actor.state, actor.leases, cluster.state.leases) == ("RESTARTING", set(), {})
    cluster.call(schedule_actor="a")
    cluster.settle()
    restart()
    cluster.settle()
    assert (actor.state, actor.may_restart) == ("ALIVE", False)


def test_a_new_leader_lists_as_a_possible_owner_each_node_that_has_yet_to_report():
    def owners(creator):
        answer = StateReader(cluster.state, 0).answer(Call(list_owners=creator))
        return [node.id for node in answer.status.nodes]

    def report_a_move():
        report = cluster.head.report()
        report.node.moved_from.append("left")
        cluster.turn(report)

    cluster = cluster_of()
    cluster.settle()
    report_a_move()
    head = [cluster.head.info.id]
    assert (owners("left"), owners("crashed")) == (head, [])
    cluster.restart_gcs()
    assert (owners("left"), owners("crashed")) == (head, head)
    report_a_move()
    assert (owners("left"), owners("crashed")) == (head, [])
