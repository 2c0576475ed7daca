"""Tests the controller's step, with no cluster: the tests play the replicas and the clock."""

import itertools

import pytest

from roost.protocol import Reason
from roost.serve._common.actor_names import ReleaseName
from roost.serve._common.messages import LiveConfig
from roost.serve._control import views
from roost.serve._control.decide import (
    AskForRoom,
    FinishRequests,
    ReconfigureReplica,
    RetireRelease,
    StartReplica,
    StopReplica,
    decide,
)
from roost.serve._control.routes import routes_of
from roost.serve._control.state import (
    ControllerState,
    NodeSummary,
    ReleaseState,
    ReplicaFault,
    ReplicaPhase,
)
from roost.serve._deploying.build import DeploymentSpec
from roost.serve._deploying.settings import DeploymentSettings

BUSY = Reason("BUSY", "queued", "it is full")
NEVER = Reason("NO_NODE_TYPE", "never", "none has 64 CPUs", "add one")


class FakeCluster:
    """A controller's state and a clock, with actions carried out as if they always succeed."""

    def __init__(self):
        self.state, self.now_s = ControllerState(), 0.0
        self._numbers = itertools.count(1)

    def deploy(self, version="v1", app="app", route="/", name="D", config=None, **options):
        settings = DeploymentSettings().updated(options)
        spec = DeploymentSpec(version, settings, LiveConfig(config, 5), settings.resources())
        release = ReleaseState(
            ReleaseName(app, next(self._numbers)), route, False, name, {name: spec}
        )
        self.state.app(app).releases.append(release)
        return release

    def deploy_composed(self, version, callee="D"):
        release = self.deploy(version, name=callee)
        release.specs["Caller"] = release.specs[callee]._replace(callees={callee})
        release.ingress = "Caller"

    @property
    def deployment(self):
        return self.state.apps["app"].deployments["D"]

    def step(self, after_s=0.0):
        self.now_s += after_s
        return decide(self.state, self.now_s, lambda: str(next(self._numbers)))

    def settle(self, nodes=()):
        """Step until nothing happens, and return the actions. Replicas take `nodes` in turn."""
        done, nodes, quiet = [], iter(nodes), 0
        while quiet < 2:
            actions = self.step()
            quiet = 0 if actions else quiet + 1
            done += actions
            for action in actions:
                self.perform(action, nodes)
        return done

    def perform(self, action, nodes=()):
        match action:
            case StartReplica(replica, release):
                replica.live_config = release.specs[replica.name.deployment.name].live_config
                replica.node_ids = (next(iter(nodes), "n"),)
            case ReconfigureReplica(replica, live_config):
                replica.live_config, replica.pending_config = live_config, None
            case StopReplica(replica):
                replica.ended = True

    def block(self, reason, after_s=2.0, in_the_way=1):
        """Give every starting replica this reason to wait, and step.

        If asked, the cluster says to stop the first `in_the_way` of the replicas that may stop.
        With 0, it says to empty the first draining node that is offered.
        """
        for deployment in self.state.apps["app"].deployments.values():
            for replica in deployment.in_phase(ReplicaPhase.STARTING):
                replica.reason, replica.reason_at_s = reason, self.now_s + after_s
        actions = self.step(after_s)
        for (question,) in only(AskForRoom, actions):
            question.answer, question.answered_s = question.stoppable[:in_the_way], self.now_s
            if not in_the_way:
                node = tuple(question.draining_node_ids[:1])
                question.answer = [each for each in question.stoppable if each.node_ids == node]
        return [each for each in actions + self.step() if not isinstance(each, AskForRoom)]

    def versions(self):
        return sorted(
            replica.name.version for replica in self.deployment.in_phase(ReplicaPhase.RUNNING)
        )

    def status(self, app="app"):
        return views.app_status(self.state, self.state.apps[app])


def only(kind, actions):
    return [action for action in actions if isinstance(action, kind)]


@pytest.fixture
def cluster():
    return FakeCluster()


@pytest.mark.parametrize(("count", "max_surge"), [(1, 1), (3, 1), (10, 2)])
def test_an_update_keeps_the_count_running_and_adds_few(cluster, count, max_surge):
    first = cluster.deploy(num_replicas=count)
    cluster.settle()
    cluster.deploy("v2", num_replicas=count)
    retired = []
    for _ in range(10 * count):
        for action in (actions := cluster.step()):
            cluster.perform(action)
        retired += only(RetireRelease, actions)
        assert len(cluster.versions()) >= count
        assert len(cluster.deployment.replicas) <= count + max_surge
    assert (cluster.versions(), retired) == (["v2"] * count, [RetireRelease(first)])
    assert cluster.status().status == "RUNNING"


def test_on_a_full_cluster_one_old_replica_goes_first_if_the_cluster_says_that_it_helps(cluster):
    cluster.deploy(num_replicas=3)
    cluster.settle()
    cluster.deploy("v2", num_replicas=3)
    cluster.step()
    assert cluster.block(BUSY, in_the_way=0) == []
    (stop,) = cluster.block(BUSY)
    assert cluster.block(BUSY) == [], "its resources are about to be free"
    cluster.perform(stop)
    # The reason is from before the resources were freed.
    assert only(AskForRoom | StopReplica, cluster.step()) == []
    assert cluster.versions() == ["v1", "v1"]


def test_an_answer_on_a_replica_that_no_longer_waits_stops_nothing(cluster):
    cluster.deploy(num_replicas=2)
    cluster.settle()
    cluster.deploy("v2", num_replicas=3)
    first, second = (start.replica for start in cluster.step())
    first.reason = BUSY
    ((question,),) = cluster.step()
    assert cluster.step(60) == [], "one question is asked at a time"
    first.reason, second.reason = None, BUSY
    question.answer, question.answered_s = question.stoppable, cluster.now_s
    assert [type(action) for action in cluster.step()] == [AskForRoom]


def starts_and_stops(actions):
    return [
        (type(each).__name__, each.replica.name.deployment.name, each.replica.name.version)
        for each in only(StartReplica | StopReplica, actions)
    ]


def test_a_caller_is_replaced_after_its_callee(cluster):
    cluster.deploy_composed("v1")
    assert starts_and_stops(cluster.settle()) == [
        ("StartReplica", "D", "v1"),
        ("StartReplica", "Caller", "v1"),
    ]
    cluster.deploy_composed("v2")
    assert starts_and_stops(cluster.settle()) == [
        ("StartReplica", "D", "v2"),
        ("StopReplica", "D", "v1"),
        ("StartReplica", "Caller", "v2"),
        ("StopReplica", "Caller", "v1"),
    ]


def test_a_new_callee_gets_the_resources_of_the_old_caller_before_that_of_its_callee(cluster):
    cluster.deploy_composed("v1")
    cluster.settle()
    cluster.deploy_composed("v2", callee="E")
    assert starts_and_stops(cluster.step()) == [("StartReplica", "E", "v2")]
    assert starts_and_stops(cluster.block(BUSY)) == [("StopReplica", "Caller", "v1")]
    # The callee may yet fail, so nothing that would call it starts.
    assert cluster.step() == []


def test_a_caller_that_dies_is_replaced_though_its_callee_still_waits(cluster):
    cluster.deploy_composed("v1")
    cluster.settle()
    cluster.deploy_composed("v2")
    cluster.step()
    assert cluster.block(NEVER) == []
    cluster.state.apps["app"].deployments["Caller"].replicas[0].fault = ReplicaFault("it died")
    assert starts_and_stops(cluster.step()) == [
        ("StopReplica", "Caller", "v1"),
        ("StartReplica", "Caller", "v2"),
    ]


def test_a_larger_replica_is_given_the_resources_of_several(cluster):
    cluster.deploy(num_replicas=2)
    cluster.settle()
    cluster.deploy("v2", num_replicas=2, ray_actor_options={"num_cpus": 2})
    cluster.step()
    assert len(only(StopReplica, cluster.block(BUSY, in_the_way=2))) == 2


def test_a_dropped_deployment_stays_until_the_end_unless_its_resources_are_needed(cluster):
    cluster.deploy()
    cluster.settle()
    cluster.deploy(name="E")
    assert only(StopReplica, cluster.step()) == []
    assert routes_of(cluster.state)["/"].deployment.name == "D"
    assert [stop.replica.name.deployment.name for stop in cluster.block(BUSY)] == ["D"]


@pytest.mark.parametrize(
    ("reason", "options"), [(NEVER, {"num_cpus": 64}), (BUSY, {"num_gpus": 1})]
)
def test_no_old_replica_goes_if_its_resources_are_of_no_use(cluster, reason, options):
    cluster.deploy()
    cluster.settle()
    cluster.deploy("v2", ray_actor_options=options)
    cluster.step()
    assert cluster.block(reason, in_the_way=int(reason is NEVER)) == []
    assert (cluster.status().status, cluster.status().message) == (
        "DEPLOYING",
        f"D: a replica waits: {reason}",
    )


def test_a_release_that_fails_halfway_is_rolled_back(cluster):
    cluster.deploy(num_replicas=2)
    cluster.settle()
    cluster.deploy("v2", num_replicas=2)
    for _ in range(2):
        cluster.perform(*cluster.step())
    assert cluster.versions() == ["v1", "v2"]
    failures = 0
    for _ in range(30):
        for action in cluster.step(60):
            if isinstance(action, StartReplica) and action.replica.name.version == "v2":
                action.replica.fault, failures = ReplicaFault("no weights"), failures + 1
            else:
                cluster.perform(action)
    assert failures == 6
    assert cluster.versions() == ["v1", "v1"]
    status = cluster.status()
    assert (status.status, status.message) == (
        "DEPLOY_FAILED",
        "D: a replica could not start: no weights",
    )


def test_replacement_backs_off_and_never_gives_up_once_it_has_run(cluster):
    cluster.deploy()
    cluster.settle()
    pauses = []
    for _ in range(9):
        cluster.deployment.live_replicas()[0].fault, began_s = (
            ReplicaFault("it crashed"),
            cluster.now_s,
        )
        actions = cluster.step()
        cluster.perform(*only(StopReplica, actions))
        while not only(StartReplica, actions):
            actions = cluster.step(0.5)
        pauses.append(cluster.now_s - began_s)
    assert pauses == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert (cluster.status().status, cluster.deployment.cannot_start) == ("UNHEALTHY", True)
    cluster.perform(*actions)
    cluster.step()
    assert (cluster.status().status, cluster.deployment.cannot_start) == ("RUNNING", False)


def test_a_change_of_live_config_starts_and_stops_nothing(cluster):
    cluster.deploy(num_replicas=2)
    cluster.settle()
    cluster.deploy(num_replicas=2, config=b"new")
    done = cluster.settle()
    assert (len(only(ReconfigureReplica, done)), only(StartReplica | StopReplica, done)) == (2, [])


def test_replicas_are_reconfigured_in_turn_so_a_bad_user_config_reaches_one(cluster):
    cluster.deploy(num_replicas=3, config=b"good")
    cluster.settle()
    cluster.deploy(num_replicas=3, config=b"bad")
    (tune,) = cluster.step()
    assert cluster.step(1000) == []
    assert "has not yet returned from reconfigure" in cluster.status().message
    tune.replica.live_config, tune.replica.reconfigure_error = LiveConfig(b"", 0), "ValueError: no"
    assert only(ReconfigureReplica | StartReplica | StopReplica, cluster.settle()) == [
        ReconfigureReplica(tune.replica, LiveConfig(b"good", 5))
    ]
    assert cluster.status().status == "DEPLOY_FAILED"


def test_a_reconfigure_that_hangs_does_not_hold_up_the_next_release(cluster):
    cluster.deploy(config=b"first")
    cluster.settle()
    cluster.deploy(config=b"hangs")
    (tune,) = cluster.step()
    cluster.deploy(config=b"last")
    assert only(StopReplica, cluster.step(49)) == []
    cluster.perform(*only(StopReplica, cluster.step(2)))
    cluster.settle()
    assert (tune.replica.ended, cluster.status().status) == (True, "RUNNING")


def replica_whose_pause_timed_out(cluster):
    """Return a replica whose requests have outlasted the pause for a reconfigure."""
    cluster.deploy(config=b"first")
    cluster.settle()
    cluster.deploy(config=b"second")
    (tune,) = cluster.step()
    tune.replica.pause_timed_out, tune.replica.pending_config = True, None
    return tune.replica


@pytest.mark.parametrize("end", ["finishes", "is deleted", "is in the way"])
def test_a_replica_that_keeps_its_config_is_replaced_and_stays_for_its_requests(cluster, end):
    old = replica_whose_pause_timed_out(cluster)
    assert only(FinishRequests | StopReplica, cluster.settle()) == [FinishRequests(old)]
    assert (cluster.status().status, cluster.step(1000)) == ("RUNNING", [])
    if end == "finishes":
        old.finished = True
    elif end == "is deleted":
        cluster.state.apps["app"].releases = []
    else:
        cluster.deploy("v2", config=b"second")
        cluster.step()
    assert StopReplica(old) in (cluster.block(BUSY) if end == "is in the way" else cluster.step())


def test_on_a_full_cluster_a_replica_that_keeps_its_config_goes_first(cluster):
    old = replica_whose_pause_timed_out(cluster)
    cluster.step()
    assert cluster.block(BUSY) == [StopReplica(old)]


def test_a_wait_that_is_not_for_resources_stops_no_replica(cluster):
    cluster.deploy()
    cluster.settle()
    cluster.deploy("v2")
    cluster.step()
    assert cluster.block(Reason("STORE_AWAY", "stuck", "Redis does not answer")) == []


def test_a_crash_loop_is_named_with_its_last_cause_until_a_replica_runs_steadily(cluster):
    cluster.deploy()
    for code in range(3):
        cluster.now_s += 5
        cluster.settle()
        cluster.deployment.replicas[0].fault = ReplicaFault(f"exit code {code}")
        cluster.settle()
    (reason,) = cluster.status().waiting.values()
    assert (reason.reason, cluster.status().status) == ("CRASH_LOOP", "UNHEALTHY")
    assert "3 times in a row, so a start waits 1 s" in reason.detail
    assert reason.detail.endswith("exit code 2")
    cluster.now_s += 1
    cluster.settle()
    assert (cluster.status().waiting, cluster.versions()) == ({}, ["v1"])
    assert "exit code 2" in cluster.status().message
    cluster.step(31)
    assert cluster.status().message == ""


def test_taking_a_user_config_away_replaces_the_replicas_that_had_it(cluster):
    cluster.deploy()
    cluster.settle()
    cluster.deploy(config=b"some")
    assert only(StartReplica | StopReplica, cluster.settle()) == []
    cluster.deploy()
    assert [
        type(each)
        for each in only(ReconfigureReplica | StartReplica | StopReplica, cluster.settle())
    ] == [StartReplica, StopReplica]


def test_shrinking_empties_nodes(cluster):
    def node(used, is_head=False):
        return NodeSummary(is_head, False, {"CPU": 4}, {"CPU": 4 - used})

    cluster.state.nodes = {"head": node(1, True), "shared": node(2), "two": node(2), "one": node(1)}
    cluster.deploy(num_replicas=5)
    cluster.settle(["two", "one", "head", "two", "shared"])
    cluster.deploy(num_replicas=2)
    assert [stop.replica.node_ids[0] for stop in only(StopReplica, cluster.step())] == [
        "one",
        "two",
        "two",
    ]


def test_replicas_on_a_draining_node_all_move_at_once_and_serve_until_then(cluster):
    cluster.deploy(num_replicas=3)
    cluster.settle()
    cluster.state.nodes = {"n": NodeSummary(False, True, {}, {})}
    starts = cluster.step()
    assert (len(only(StartReplica, starts)), cluster.block(BUSY, in_the_way=0)) == (3, [])
    assert cluster.status().deployments["D"].replica_states == {
        "PENDING_MIGRATION": 3,
        "STARTING": 3,
    }
    cluster.perform(starts[0], ["other"])
    assert [stop.replica.node_ids for stop in cluster.step()] == [("n",)]


def test_on_a_full_cluster_draining_nodes_are_emptied_one_at_a_time(cluster):
    cluster.deploy(num_replicas=4)
    cluster.settle(["a", "a", "b", "c"])
    cluster.state.nodes = dict.fromkeys("abc", NodeSummary(False, True, {}, {}))
    starts = cluster.step()
    stops = cluster.block(BUSY, in_the_way=0)
    assert [stop.replica.node_ids for stop in stops] == [("a",), ("a",)]
    for stop in stops:
        cluster.perform(stop)
    cluster.step()
    assert cluster.block(BUSY, in_the_way=0) == []
    cluster.perform(starts[0], ["new"])
    assert [stop.replica.node_ids for stop in cluster.block(BUSY, in_the_way=0)] == [("b",)]


def test_an_optional_drain_stops_no_replica_early_and_may_be_called_off(cluster):
    cluster.deploy(num_replicas=2)
    cluster.settle(["a", "b"])
    cluster.state.nodes = {"a": NodeSummary(False, True, {}, {}, drain_is_optional=True)}
    (start,) = cluster.step()
    assert cluster.block(BUSY) == []
    cluster.state.nodes = {}
    assert cluster.step() == [StopReplica(start.replica)]


def test_a_route_goes_to_whoever_asked_first_and_two_can_be_swapped(cluster):
    slow = cluster.deploy(app="slow")
    specs, slow.specs = slow.specs, None
    cluster.deploy(app="late")
    cluster.settle()
    assert "being used by the application slow" in cluster.status("late").message
    slow.specs = specs
    cluster.deploy(app="late", route="/late")
    cluster.settle()
    cluster.deploy(app="slow", route="/late")
    cluster.deploy(app="late")
    cluster.settle()
    routes = {prefix: route.deployment.app for prefix, route in routes_of(cluster.state).items()}
    assert routes == {"/late": "slow", "/": "late"}


def target_after(cluster, seconds, load):
    """Run for `seconds` with `load` requests in all, and return the target number of replicas."""
    for _ in range(seconds):
        running = cluster.deployment.in_phase(ReplicaPhase.RUNNING)
        for replica in running:
            replica.load = load / len(running)
        for action in cluster.step(1):
            cluster.perform(action)
    return cluster.deployment.target_replicas


def test_autoscaling_follows_the_load_after_its_delays(cluster):
    cluster.deploy(num_replicas="auto", autoscaling_config={"max_replicas": 4})
    cluster.settle()
    assert target_after(cluster, 100, load=2) == 1
    assert target_after(cluster, 29, load=6) == 1
    assert target_after(cluster, 30, load=6) == 3
    assert target_after(cluster, 70, load=1000) == 4
    assert target_after(cluster, 600, load=0) == 4
    assert target_after(cluster, 40, load=0) == 1


def test_autoscaling_leaves_zero_at_once_and_returns_only_with_no_request(cluster):
    scaling = {"min_replicas": 0, "downscale_delay_s": 5, "downscale_to_zero_delay_s": 50}
    cluster.deploy(autoscaling_config=scaling)
    assert only(StartReplica, cluster.settle()) == []
    cluster.deployment.scaling.queues["router"] = cluster.now_s, 1
    assert len(only(StartReplica, cluster.settle())) == 1
    assert target_after(cluster, 200, load=0.001) == 1
    assert target_after(cluster, 70, load=0) == 1
    assert target_after(cluster, 20, load=0) == 0
