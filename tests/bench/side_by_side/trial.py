"""A trial is one system on one fresh cluster, in one round. Here are the clusters.

All that differs between the systems is in their `_clusters` and `_planner` modules.
"""

import importlib
import time

SYSTEMS = ("roost", "ray")
# What groups reserve, so that they compete with no task for a CPU.
SLOT = "slot"
QUICK_SHARE = 0.02


class Trial:
    def __init__(self, system, round, quick):
        self.round = round
        self._name, self._share = system, QUICK_SHARE if quick else 1

    def count(self, full):
        return max(round(full * self._share), 1)

    def seconds(self, full_s):
        return full_s * self._share

    def load(self, part):
        return importlib.import_module(f"{__package__}.{self._name}_{part}")

    def import_system(self):
        self.api, self.clusters = importlib.import_module(self._name), self.load("clusters")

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
    """What `init` starts by itself."""
    started = time.perf_counter()
    trial.import_system()
    trial.api.init(num_cpus=2, resources={SLOT: 1000}, include_dashboard=False)
    trial.api.get(trial.nothing.remote())
    trial.first_result_s = time.perf_counter() - started
    trial.warm_up()


def three_nodes(trial):
    """The driver is on a head without CPUs. One node runs tasks, and two can hold a group."""
    trial.import_system()
    trial.raylet_pids = trial.clusters.start_fixed([{"CPU": 2, SLOT: 1}, {"CPU": 0, SLOT: 1}])
    trial.warm_up()
    # Ray checks a node's health only once it is 5 s old.
    time.sleep(trial.seconds(2))


def three_more_nodes(trial):
    """The same again, for a second measure that uses up the spare node."""
    three_nodes(trial)


def autoscaled(trial):
    """A head without CPUs. Each type has a resource of its own, and so needs its own launch."""
    trial.import_system()
    trial.node_types = [f"kind{number}" for number in range(trial.count(2))]
    trial.clusters.start_autoscaled({name: {"CPU": 1, name: 1} for name in trial.node_types})


def no_cluster(trial):
    pass
