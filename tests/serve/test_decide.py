"""The controller's step, with no cluster: the tests play the replicas and the clock."""

import itertools

import pytest

from roost.protocol import Reason
from roost.serve._build import Plan
from roost.serve._control import views
from roost.serve._control.decide import Finish, Retire, Start, Stop, Tune, decide
from roost.serve._control.state import Fault, Node, Phase, Release, State
from roost.serve._names import ReleaseName
from roost.serve._records import Tuning
from roost.serve._settings import Settings

BUSY = Reason("BUSY", "queued", "it is full")
NEVER = Reason("NO_NODE_TYPE", "never", "none has 64 CPUs", "add one")


class World:
    def __init__(self):
        self.state, self.now_s = State(), 0.0
        self._numbers = itertools.count(1)

    def deploy(self, version="v1", app="app", route="/", name="D", config=None, **options):
        settings = Settings().updated(options)
        plan = Plan(version, settings, Tuning(config, 5), settings.resources())
        release = Release(ReleaseName(app, next(self._numbers)), route, False, name, {name: plan})
        self.state.app(app).releases.append(release)
        return release

    def deploy_composed(self, version, callee="D"):
        release = self.deploy(version, name=callee)
        release.plans["Caller"] = release.plans[callee]._replace(callees={callee})
        release.ingress = "Caller"

    @property
    def deployment(self):
        return self.state.apps["app"].deployments["D"]

    def step(self, after_s=0.0):
        self.now_s += after_s
        return decide(self.state, self.now_s, lambda: str(next(self._numbers)))

    def settle(self, nodes=()):
        """Does all that is asked, and returns that. New replicas go to `nodes` in turn."""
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
            case Start(replica, release):
                replica.tuning = release.plans[replica.name.deployment.name].tuning
                replica.node_ids = (next(iter(nodes), "n"),)
            case Tune(replica, tuning):
                replica.tuning, replica.tuning_to = tuning, None
            case Stop(replica):
                replica.ended = True

    def block(self, reason, after_s=2.0):
        for deployment in self.state.apps["app"].deployments.values():
            for replica in deployment.in_phase(Phase.STARTING):
                replica.reason, replica.reason_at_s = reason, self.now_s + after_s
        return self.step(after_s)

    def versions(self):
        return sorted(replica.name.version for replica in self.deployment.in_phase(Phase.RUNNING))

    def status(self, app="app"):
        return views.app_status(self.state, self.state.apps[app])


def only(kind, actions):
    return [action for action in actions if isinstance(action, kind)]


@pytest.fixture
def world():
    return World()


@pytest.mark.parametrize(("count", "surge"), [(1, 1), (3, 1), (10, 2)])
def test_an_update_keeps_the_count_running_and_adds_few(world, count, surge):
    first = world.deploy(num_replicas=count)
    world.settle()
    world.deploy("v2", num_replicas=count)
    retired = []
    for _ in range(10 * count):
        for action in (actions := world.step()):
            world.perform(action)
        retired += only(Retire, actions)
        assert len(world.versions()) >= count
        assert len(world.deployment.replicas) <= count + surge
    assert (world.versions(), retired) == (["v2"] * count, [Retire(first)])
    assert world.status().status == "RUNNING"


def test_with_no_room_one_old_replica_goes_first_and_no_more_if_others_take_its_room(world):
    world.deploy(num_replicas=3)
    world.settle()
    world.deploy("v2", num_replicas=3)
    world.step()
    (stop,) = world.block(BUSY)
    world.perform(stop)
    world.step()
    assert world.block(BUSY) == []
    assert world.versions() == ["v1", "v1"]


def story(actions):
    return [
        (type(each).__name__, each.replica.name.deployment.name, each.replica.name.version)
        for each in only(Start | Stop, actions)
    ]


def test_a_caller_is_replaced_after_its_callee(world):
    world.deploy_composed("v1")
    assert story(world.settle()) == [("Start", "D", "v1"), ("Start", "Caller", "v1")]
    world.deploy_composed("v2")
    assert story(world.settle()) == [
        ("Start", "D", "v2"),
        ("Stop", "D", "v1"),
        ("Start", "Caller", "v2"),
        ("Stop", "Caller", "v1"),
    ]


def test_a_new_callee_gets_the_room_of_the_old_caller_before_that_of_its_callee(world):
    world.deploy_composed("v1")
    world.settle()
    world.deploy_composed("v2", callee="E")
    assert story(world.step()) == [("Start", "E", "v2")]
    assert story(world.block(BUSY)) == [("Stop", "Caller", "v1")]
    # The callee may yet fail, so nothing that would call it starts.
    assert world.step() == []


def test_a_caller_that_dies_is_replaced_though_its_callee_still_waits(world):
    world.deploy_composed("v1")
    world.settle()
    world.deploy_composed("v2")
    world.step()
    assert world.block(NEVER) == []
    world.state.apps["app"].deployments["Caller"].replicas[0].fault = Fault("it died")
    assert story(world.step()) == [("Stop", "Caller", "v1"), ("Start", "Caller", "v2")]


def test_a_larger_replica_is_given_the_room_of_several(world):
    world.deploy(num_replicas=2)
    world.settle()
    world.deploy("v2", num_replicas=2, ray_actor_options={"num_cpus": 2})
    world.step()
    world.perform(*world.block(BUSY))
    assert only(Stop, world.step()) == [], "the reason is from before the room was freed"
    assert len(only(Stop, world.block(BUSY))) == 1


def test_a_dropped_deployment_stays_until_the_end_unless_its_room_is_needed(world):
    world.deploy()
    world.settle()
    world.deploy(name="E")
    assert only(Stop, world.step()) == []
    assert views.routes_of(world.state)["/"].deployment.name == "D"
    assert [stop.replica.name.deployment.name for stop in world.block(BUSY)] == ["D"]


@pytest.mark.parametrize(
    ("reason", "options"), [(NEVER, {"num_cpus": 64}), (BUSY, {"num_gpus": 1})]
)
def test_no_old_replica_goes_if_its_room_is_of_no_use(world, reason, options):
    world.deploy()
    world.settle()
    world.deploy("v2", ray_actor_options=options)
    world.step()
    assert world.block(reason) == []
    assert (world.status().status, world.status().message) == (
        "DEPLOYING",
        f"D: a replica waits: {reason}",
    )


def test_a_release_that_fails_halfway_is_rolled_back(world):
    world.deploy(num_replicas=2)
    world.settle()
    world.deploy("v2", num_replicas=2)
    for _ in range(2):
        world.perform(*world.step())
    assert world.versions() == ["v1", "v2"]
    failures = 0
    for _ in range(30):
        for action in world.step(60):
            if isinstance(action, Start) and action.replica.name.version == "v2":
                action.replica.fault, failures = Fault("no weights"), failures + 1
            else:
                world.perform(action)
    assert failures == 6
    assert world.versions() == ["v1", "v1"]
    status = world.status()
    assert (status.status, status.message) == (
        "DEPLOY_FAILED",
        "D: a replica could not start: no weights",
    )


def test_replacement_backs_off_and_never_gives_up_once_it_has_run(world):
    world.deploy()
    world.settle()
    pauses = []
    for _ in range(9):
        world.deployment.living()[0].fault, began_s = Fault("it crashed"), world.now_s
        actions = world.step()
        world.perform(*only(Stop, actions))
        while not only(Start, actions):
            actions = world.step(0.5)
        pauses.append(world.now_s - began_s)
    assert pauses == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert (world.status().status, world.deployment.cannot_start) == ("UNHEALTHY", True)
    world.perform(*actions)
    world.step()
    assert (world.status().status, world.deployment.cannot_start) == ("RUNNING", False)


def test_a_change_of_tuning_starts_and_stops_nothing(world):
    world.deploy(num_replicas=2)
    world.settle()
    world.deploy(num_replicas=2, config=b"new")
    done = world.settle()
    assert (len(only(Tune, done)), only(Start | Stop, done)) == (2, [])


def test_replicas_are_reconfigured_in_turn_so_a_bad_user_config_reaches_one(world):
    world.deploy(num_replicas=3, config=b"good")
    world.settle()
    world.deploy(num_replicas=3, config=b"bad")
    (tune,) = world.step()
    assert world.step(1000) == []
    assert "has not yet returned from reconfigure" in world.status().message
    tune.replica.tuning, tune.replica.tuning_error = Tuning(b"", 0), "ValueError: no"
    assert only(Tune | Start | Stop, world.settle()) == [Tune(tune.replica, Tuning(b"good", 5))]
    assert world.status().status == "DEPLOY_FAILED"


def test_a_reconfigure_that_hangs_does_not_hold_up_the_next_release(world):
    world.deploy(config=b"first")
    world.settle()
    world.deploy(config=b"hangs")
    (tune,) = world.step()
    world.deploy(config=b"last")
    assert only(Stop, world.step(49)) == []
    world.perform(*only(Stop, world.step(2)))
    world.settle()
    assert (tune.replica.ended, world.status().status) == (True, "RUNNING")


def outlasting(world):
    """The replica whose requests outlast the wait for a reconfigure."""
    world.deploy(config=b"first")
    world.settle()
    world.deploy(config=b"second")
    (tune,) = world.step()
    tune.replica.keeps_config, tune.replica.tuning_to = True, None
    return tune.replica


@pytest.mark.parametrize("end", ["finishes", "is deleted", "is in the way"])
def test_a_replica_that_keeps_its_config_is_replaced_and_stays_for_its_requests(world, end):
    old = outlasting(world)
    assert only(Finish | Stop, world.settle()) == [Finish(old)]
    assert (world.status().status, world.step(1000)) == ("RUNNING", [])
    if end == "finishes":
        old.finished = True
    elif end == "is deleted":
        world.state.apps["app"].releases = []
    else:
        world.deploy("v2", config=b"second")
        world.step()
    assert Stop(old) in (world.block(BUSY) if end == "is in the way" else world.step())


def test_with_no_room_a_replica_that_keeps_its_config_goes_first(world):
    old = outlasting(world)
    world.step()
    assert world.block(BUSY) == [Stop(old)]


def test_a_wait_that_is_not_for_room_stops_no_replica(world):
    world.deploy()
    world.settle()
    world.deploy("v2")
    world.step()
    assert world.block(Reason("STORE_AWAY", "stuck", "Redis does not answer")) == []


def test_a_crash_loop_is_named_with_its_last_cause_until_a_replica_runs_steadily(world):
    world.deploy()
    for code in range(3):
        world.now_s += 5
        world.settle()
        world.deployment.replicas[0].fault = Fault(f"exit code {code}")
        world.settle()
    (reason,) = world.status().waiting.values()
    assert (reason.reason, world.status().status) == ("CRASH_LOOP", "UNHEALTHY")
    assert "3 times in a row, so a start waits 1 s" in reason.detail
    assert reason.detail.endswith("exit code 2")
    world.now_s += 1
    world.settle()
    assert (world.status().waiting, world.versions()) == ({}, ["v1"])
    assert "exit code 2" in world.status().message
    world.step(31)
    assert world.status().message == ""


def test_taking_a_user_config_away_replaces_the_replicas_that_had_it(world):
    world.deploy()
    world.settle()
    world.deploy(config=b"some")
    assert only(Start | Stop, world.settle()) == []
    world.deploy()
    assert [type(each) for each in only(Tune | Start | Stop, world.settle())] == [Start, Stop]


def test_shrinking_empties_nodes(world):
    def node(used, is_head=False):
        return Node(is_head, False, {"CPU": 4}, {"CPU": 4 - used})

    world.state.nodes = {"head": node(1, True), "shared": node(2), "two": node(2), "one": node(1)}
    world.deploy(num_replicas=5)
    world.settle(["two", "one", "head", "two", "shared"])
    world.deploy(num_replicas=2)
    assert [stop.replica.node_ids[0] for stop in only(Stop, world.step())] == ["one", "two", "two"]


def test_replicas_on_a_draining_node_all_move_at_once_and_serve_until_then(world):
    world.deploy(num_replicas=3)
    world.settle()
    world.state.nodes = {"n": Node(False, True, {}, {})}
    starts = world.step()
    assert (len(only(Start, starts)), world.block(BUSY)) == (3, [])
    assert world.status().deployments["D"].replica_states == {"PENDING_MIGRATION": 3, "STARTING": 3}
    world.perform(starts[0], ["other"])
    assert [stop.replica.node_ids for stop in world.step()] == [("n",)]


def test_on_a_full_cluster_draining_nodes_are_emptied_one_at_a_time(world):
    world.deploy(num_replicas=4)
    world.settle(["a", "a", "b", "c"])
    world.state.nodes = dict.fromkeys("abc", Node(False, True, {}, {}))
    starts = world.step()
    stops = world.block(BUSY)
    assert [stop.replica.node_ids for stop in stops] == [("a",), ("a",)]
    for stop in stops:
        world.perform(stop)
    world.step()
    assert world.block(BUSY) == []
    world.perform(starts[0], ["new"])
    assert [stop.replica.node_ids for stop in world.block(BUSY)] == [("b",)]


def test_a_route_goes_to_whoever_asked_first_and_two_can_be_swapped(world):
    slow = world.deploy(app="slow")
    plans, slow.plans = slow.plans, None
    world.deploy(app="late")
    world.settle()
    assert "being used by the application slow" in world.status("late").message
    slow.plans = plans
    world.deploy(app="late", route="/late")
    world.settle()
    world.deploy(app="slow", route="/late")
    world.deploy(app="late")
    world.settle()
    routes = {
        prefix: route.deployment.app for prefix, route in views.routes_of(world.state).items()
    }
    assert routes == {"/late": "slow", "/": "late"}


def wanted_after(world, seconds, load):
    """With `load` requests in all, throughout."""
    for _ in range(seconds):
        running = world.deployment.in_phase(Phase.RUNNING)
        for replica in running:
            replica.load = load / len(running)
        for action in world.step(1):
            world.perform(action)
    return world.deployment.wanted


def test_autoscaling_follows_the_load_after_its_delays(world):
    world.deploy(num_replicas="auto", autoscaling_config={"max_replicas": 4})
    world.settle()
    assert wanted_after(world, 100, load=2) == 1
    assert wanted_after(world, 29, load=6) == 1
    assert wanted_after(world, 30, load=6) == 3
    assert wanted_after(world, 70, load=1000) == 4
    assert wanted_after(world, 600, load=0) == 4
    assert wanted_after(world, 40, load=0) == 1


def test_autoscaling_leaves_zero_at_once_and_returns_only_with_no_request(world):
    scaling = {"min_replicas": 0, "downscale_delay_s": 5, "downscale_to_zero_delay_s": 50}
    world.deploy(autoscaling_config=scaling)
    assert only(Start, world.settle()) == []
    world.deployment.scaling.queues["router"] = world.now_s, 1
    assert len(only(Start, world.settle())) == 1
    assert wanted_after(world, 200, load=0.001) == 1
    assert wanted_after(world, 70, load=0) == 1
    assert wanted_after(world, 20, load=0) == 0
