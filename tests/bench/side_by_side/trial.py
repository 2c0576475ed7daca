"""Defines a trial, and the functions that start each kind of cluster for one.

All that differs between the systems is in their `_clusters` and `_planner` modules.
"""

import importlib
import time

SYSTEMS = ("roost", "ray")
# What groups reserve, so that they compete with no task for a CPU.
SLOT = "slot"
QUICK_SHARE = 0.02


class Trial:
    """One system on one fresh cluster, in one round. `api` is the `roost` or the `ray` module."""

    def __init__(self, system, round, quick):
        self.round = round
        self._name, self._share = system, QUICK_SHARE if quick else 1

    def count(self, full):
        """Return this count, scaled down in a quick run."""
        return max(round(full * self._share), 1)

    def seconds(self, full_s):
        return full_s * self._share

    def load(self, part):
        return importlib.import_module(f"{__package__}.{self._name}_{part}")

    def import_system(self, as_ray=False):
        """Import the system. With `as_ray`, `import ray` gives it, whichever it is."""
        if as_ray and self._name == "roost":
            importlib.import_module("roost.ray_compat.as_ray").install()
        self.api = importlib.import_module("ray" if as_ray else self._name)
        self.clusters = self.load("clusters")

        # Defined here, so that workers get it by value and import nothing for it.
        @self.api.remote
        def nothing():
            pass

        self.nothing = nothing

    def warm_up(self):
        """Start the workers, and let whatever starts in the background finish."""
        self.api.get([self.nothing.remote() for _ in range(self.count(500))])
        time.sleep(self.seconds(3))


def one_node(trial):
    """Start the cluster that `init` starts by itself."""
    started = time.perf_counter()
    trial.import_system()
    trial.api.init(num_cpus=2, resources={SLOT: 1000}, include_dashboard=False)
    trial.api.get(trial.nothing.remote())
    trial.first_result_s = time.perf_counter() - started
    trial.warm_up()


def three_nodes(trial):
    """Start a zero-CPU head for the driver, and two nodes that can hold a group. One runs tasks."""
    trial.import_system()
    trial.raylet_pids = trial.clusters.start_fixed([{"CPU": 2, SLOT: 1}, {"CPU": 0, SLOT: 1}])
    trial.warm_up()
    # Ray checks a node's health only once it is 5 s old.
    time.sleep(trial.seconds(2))


def three_more_nodes(trial):
    """Start the same three nodes anew, for a second measure that kills or freezes one."""
    three_nodes(trial)


def four_nodes(trial):
    """Start a zero-CPU head for the driver, and three nodes with two CPUs each."""
    trial.import_system()
    trial.raylet_pids = trial.clusters.start_fixed([{"CPU": 2}] * 3)
    trial.warm_up()


def autoscaled(trial):
    """Start a zero-CPU head.

    Each node type has a resource of its own, and so needs its own launch.
    """
    trial.import_system()
    trial.node_types = [f"kind{number}" for number in range(trial.count(2))]
    trial.clusters.start_autoscaled({name: {"CPU": 1, name: 1} for name in trial.node_types})


def for_a_library(trial):
    """Start one node, on which Ray's libraries load from its wheel."""
    trial.import_system(as_ray=True)
    trial.api.init(num_cpus=2, include_dashboard=False)
    trial.warm_up()


def no_cluster(trial):
    pass
