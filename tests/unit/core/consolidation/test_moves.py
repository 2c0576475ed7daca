"""Tests what the transcripts cannot show of moves: stale proposals, size, history and a day."""

import pytest

from roost.core.consolidation.search import MoveSearch
from roost.core.consolidation.survey import Survey
from roost.core.model.quantities import to_amounts
from roost.core.model.shapes import Shape
from roost.core.model.spec import ClusterSpec, ConsolidationSpec, NodeType
from roost.core.model.workload import TimedEntry, WorkloadJob, WorkloadTasks
from roost.history.story import history
from roost.internal.reports_pb2 import AutoscalerReport, Report
from roost.simulation.timed_work import simulate
from roost.v1.control_plane_pb2 import GetHistoryRequest
from tests.bench import day
from tests.scenarios.commands import Commands
from tests.support.sample_history import VirtualLog


def half_used(nodes, preemptible=True, **top):
    """Return a cluster with one actor on each node, whose autoscaler has then stopped."""
    commands = Commands()
    types = {"w": {"resources": {"CPU": 2}, "max_workers": nodes, "price": 2}}
    commands.up(types, idle_timeout_minutes=0.1, upscaling_speed=100, **top)
    cluster = commands.cluster
    cluster.provider.start_ms = 0
    for number in range(2 * nodes):
        cluster.actor(f"a{number}", {"CPU": 1}, preemptible=preemptible)
    cluster.wait(2)
    cluster.autoscaler_runs = False
    for node in list(cluster.state.nodes.live.values())[1:]:
        cluster.kill(cluster.state.leases[max(node.leases)].demand_id)
    cluster.wait(11)
    return cluster


def proposed(cluster):
    proposal = MoveSearch().propose(cluster.state, cluster.now_ms)
    return Report(autoscaler=AutoscalerReport(proposal=proposal))


def stays(cluster, id):
    reasons = Survey(cluster.state, cluster.now_ms).reasons(cluster.state.nodes.live[id])
    return [each.code for each in reasons]


def test_a_repeated_proposal_has_no_second_effect():
    cluster = half_used(4, consolidation={"max_nodes": 1})
    report = proposed(cluster)
    cluster.send(report, report)
    assert list(cluster.state.moves) == ["w-4"]


def test_a_proposal_is_dropped_if_its_room_has_been_taken():
    cluster = half_used(2)
    report = proposed(cluster)
    assert report.autoscaler.proposal.moves
    cluster.actor("late", {"CPU": 1})
    cluster.send(report)
    assert not (cluster.state.moves or cluster.state.preemptions)


def test_a_node_that_is_needed_for_a_request_stays():
    cluster = half_used(2)
    cluster.request_cpus(4)
    assert not proposed(cluster).autoscaler.proposal.moves


def test_warned_work_is_spared_if_its_room_is_taken_during_the_grace_period():
    cluster = half_used(2)
    cluster.send(proposed(cluster))
    (lease_id,) = cluster.state.preemptions
    cluster.actor("late", {"CPU": 1})
    cluster.wait(12)
    assert cluster.state.leases[lease_id].state == "GRANTED"
    assert not (cluster.state.moves or cluster.state.nodes.live["w-2"].drain)


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_warned_group_moves_unless_its_room_is_taken(is_taken):
    cluster = half_used(2, preemptible=False)
    cluster.kill(cluster.state.leases[min(cluster.state.nodes.live["w-2"].leases)].demand_id)
    cluster.actor("filler", {"CPU": 1})
    cluster.group("g", [{"CPU": 1}], preemptible=True)
    cluster.actor("member", {"CPU": 1}, inside="g", preemptible=True)
    cluster.kill("filler")
    cluster.wait(11)
    cluster.send(proposed(cluster))
    assert "g" in cluster.state.preemptions
    lease_ids = set(cluster.state.actors["member"].leases)
    if is_taken:
        cluster.actor("late", {"CPU": 1})
    cluster.wait(12)
    member = cluster.state.actors["member"]
    assert (member.leases == lease_ids, member.node_id) == (is_taken, "w-2" if is_taken else "w-1")
    assert not (cluster.state.moves or cluster.state.preemptions)


@pytest.mark.parametrize("kind", ["actor", "tasks"])
def test_work_is_not_stopped_while_unwilling_work_that_it_may_have_started_runs(kind):
    cluster = half_used(2)
    cluster.send(proposed(cluster))
    (lease_id,) = cluster.state.preemptions
    getattr(cluster, kind)("child", {}, home="w-2")
    cluster.wait(12)
    assert cluster.state.leases[lease_id].state == "GRANTED"
    assert "HOME_OF_WORK" in stays(cluster, "w-2")


def on_a_dear_node(count=1):
    """Return a cluster whose dear nodes each have an actor that is due to move to a cheap one."""
    commands = Commands()
    dear = {"resources": {"CPU": 3}, "max_workers": count, "price": 4}
    commands.up({"dear": dear}, idle_timeout_minutes=0.1, upscaling_speed=0.1, max_workers=20)
    cluster = commands.cluster
    for number in range(count):
        cluster.actor(f"a{number}", {"CPU": 2}, preemptible=True)
    cluster.wait(35)
    cluster.autoscaler_runs = False
    commands.apply({"cheap": {"resources": {"CPU": 2}, "max_workers": 10, "price": 1}})
    return cluster


def test_a_request_that_comes_while_the_replacement_starts_keeps_the_node():
    cluster = on_a_dear_node()
    cluster.send(proposed(cluster))
    assert cluster.state.moves
    cluster.request({"CPU": 3}, 1)
    cluster.autoscaler_runs = True
    cluster.wait(30)
    assert cluster.state.actors["a0"].node_id == "dear-1"


def test_replacements_keep_to_the_limit_on_launches():
    cluster = on_a_dear_node(6)
    cluster.send(proposed(cluster))
    (node,) = [
        x for x in cluster.state.nodes.live.values() if x.leases and not cluster.state.move_of(x)
    ]
    assert stays(cluster, node.id) == ["LAUNCH_RATE"]
    assert not proposed(cluster).autoscaler.proposal.moves


def test_a_group_stays_while_other_work_waits_for_its_cap():
    cluster = half_used(2, preemptible=False)
    cluster.kill(cluster.state.leases[min(cluster.state.nodes.live["w-2"].leases)].demand_id)
    cluster.actor("filler", {"CPU": 1})
    cluster.job("capped", cap={"CPU": 1})
    cluster.group("g", [{"CPU": 0.5}] * 2, job="capped", preemptible=True)
    cluster.kill("filler")
    cluster.wait(11)
    assert stays(cluster, "w-2") == ["MOVE_DUE"]
    cluster.tasks("behind", {"CPU": 0.5}, job="capped")
    cluster.wait(1)
    assert stays(cluster, "w-2") == ["UNMOVABLE_WORK"]


def test_work_does_not_move_to_and_fro_between_bursts():
    job, cpu = WorkloadJob("job", "default"), Shape.parse({"CPU": 1})
    types = [
        NodeType(name, to_amounts({"CPU": cpus}), max_workers=3, price_micros=price)
        for name, cpus, price in (("large", 8, 4_000_000), ("small", 1, 1_000_000))
    ]
    spec = ClusterSpec("bursts", "head", (NodeType("head"), *types), max_workers=6)

    def tasks(name, count, at_s, takes_s):
        work = WorkloadTasks(name, cpu, count)
        return TimedEntry(work, job, at_ms=at_s * 1000, durations_ms=(takes_s * 1000,))

    bursts = [tasks("burst", 7, at_s, 90) for at_s in range(0, 2400, 240)]
    entries = [tasks("steady", 1, 0, 2300)._replace(preemptible=True), *bursts]
    outcome = simulate(spec, entries, {"large": 20_000, "small": 20_000})
    assert not any(run.preempted for run in outcome.runs)
    assert len(outcome.nodes) == 2


def test_a_new_leader_finishes_a_move_and_the_history_tells_of_it():
    cluster = half_used(2)
    cluster.send(proposed(cluster))
    cluster.restart_gcs()
    cluster.wait(12)
    assert list(cluster.state.nodes.live) == ["head", "w-1"]
    story = str(history(VirtualLog(cluster), GetHistoryRequest(id="w-2")))
    assert "is to be emptied to save $2.00 an hour" in story
    assert "can run on node w-1" in story


def test_searches_go_on_past_the_nodes_that_cannot_be_emptied(monkeypatch):
    monkeypatch.setattr("roost.core.consolidation.search._MAX_LOOKED_AT", 2)
    cluster = half_used(6, preemptible=False)
    cluster.actor("willing", {"CPU": 1}, preemptible=True)
    cluster.wait(1)
    # It went beside another actor. Once that has ended, its node is the last to be looked at.
    home = cluster.state.nodes.live[cluster.state.actors["willing"].node_id]
    cluster.kill(cluster.state.leases[min(home.leases)].demand_id)
    cluster.autoscaler_runs = True
    cluster.wait(40)
    assert home.id not in cluster.state.nodes.live
    assert cluster.state.actors["willing"].state == "ALIVE"


def test_the_bound_is_the_price_of_the_cheapest_nodes():
    etl, backtest = (4, 0, 0, 0, 0, 0), (1, 0, 3, 0, 0, 0)
    assert day.cheapest_price(etl) == pytest.approx(0.384)
    assert day.cheapest_price(backtest) == pytest.approx(1.36)


def test_moves_bring_the_bill_of_a_short_day_closer_to_its_bound():
    entries = day.day(seed=0, bursts=2)
    on, off = (day.run(entries, ConsolidationSpec(enabled=each)) for each in (True, False))
    assert day.lower_bound(entries) < on.bill.total.cost < off.bill.total.cost
    assert not on.never_ran
    assert {run.start_ms - run.arrived_ms for run in on.runs if run.is_rerun} == {0}
