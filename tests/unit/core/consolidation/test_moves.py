"""Tests what the transcripts cannot show of moves: stale proposals, size, history and a day."""

import pytest

from roost.core.consolidation.search import MoveSearch
from roost.core.model.spec import ConsolidationSpec
from roost.history.story import history
from roost.internal.reports_pb2 import AutoscalerReport, Report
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
    on, off = (day.run(entries, 1, ConsolidationSpec(enabled=each)) for each in (True, False))
    assert day.lower_bound(entries) < on.bill.total.cost < off.bill.total.cost
    assert not on.never_ran
    assert {run.start_ms - run.arrived_ms for run in on.runs if run.is_rerun} == {0}
