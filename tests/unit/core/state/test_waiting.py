"""Tests that the index of waiting demand gives the order of service, at a cost that stays flat."""

import random
from dataclasses import replace

import pytest

from roost.core.fold.turn import Turn
from roost.core.model.quantities import ONE
from roost.core.model.shapes import Shape
from roost.core.model.spec import NO_FILE, QueueSpec
from roost.core.state.order import Shares
from roost.core.state.usage import counted_cost
from roost.core.state.waiting import rehearse
from roost.internal.calls_pb2 import Call, KillActor
from roost.internal.events_pb2 import Event
from roost.internal.types_pb2 import ActorSpec, JobSpec
from tests.unit.core.test_large_clusters import calls_made
from tests.virtual.cluster import VirtualCluster

QUEUES = (QueueSpec("a", {"GPU": 3 * ONE}), QueueSpec("b", weight=3 * ONE))


@pytest.mark.parametrize("seed", range(10))
def test_the_index_gives_what_sorting_before_each_lease_would(seed):
    rng, cluster = random.Random(seed), VirtualCluster(replace(NO_FILE, queues=QUEUES))
    state = cluster.state
    jobs = [cluster.job(f"j{n}", queue=rng.choice(["a", "b", ""])) for n in range(6)]
    for step in range(24):
        if step % 12 == 0:
            cluster.join(f"n{step}", {"CPU": 6 * ONE, "GPU": ONE})
        needs = {"CPU": rng.choice([1, 2]), "GPU": rng.choice([0, 1])}
        more = {"job": rng.choice(jobs), "priority": rng.choice([0, 0, 1])}
        if rng.random() < 0.5:
            cluster.actor(f"x{step}", needs, **more)
        else:
            cluster.tasks(f"t{step}", needs, rng.randint(1, 4), **more)
        cluster.settle()
    shares, expected = Shares(state.spec, state.usage.copy()), []
    leases = [d for demands in state.queues.values() for d in demands for _ in range(d.unmet)]
    while leases:
        leases.remove(first := min(leases, key=shares.position))
        shares.usage.add(first.share_key, counted_cost(first.ask))
        expected.append(first.id)
    assert len(expected) > 10
    assert [d.id for _, d, _ in rehearse(state.waiting, state.shares, state.queues)] == expected


def test_a_turn_costs_no_more_with_a_hundred_times_the_waiting_jobs():
    def cost(jobs):
        cluster, shape = VirtualCluster(NO_FILE), Shape.parse({"CPU": 1}).to_proto()
        raylet, turn = cluster.join("n", {"CPU": 4 * ONE}), Turn(cluster.state, 0)
        for id in map(str, range(jobs)):
            turn.emit(Event(job_started=JobSpec(id=id, home_id="head")))
            actor = ActorSpec(id=f"x{id}", job_id=id, home_id="head", shape=shape)
            turn.emit(Event(actor_created=actor))
        cluster.turn()
        cluster.turn(Call(kill_actor=KillActor(id="x0")))
        raylet.step(0)
        calls = calls_made(cluster, raylet.report())
        assert cluster.state.actors.live["x4"].leases
        return calls

    assert cost(2000) <= 1.5 * cost(20)
