"""A trial that loses its node, and one that can never be placed."""

import os
import tempfile
import threading
from pathlib import Path

import ray
from cluster import kill_node, never_running
from ray import tune

STORAGE = os.path.abspath("results")


def halt_after_a_checkpoint(config):
    """Report one checkpoint and hang. A trial that starts from that checkpoint finishes."""
    metrics = {"node": ray.get_runtime_context().get_node_id()}
    if tune.get_checkpoint():
        tune.report(metrics | {"resumed": True})
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "state").touch()
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))
    tune.report(metrics | {"halts": True})
    threading.Event().wait()


class KillNodes(tune.Callback):
    """Kills the nodes of both trials, once both hang."""

    def __init__(self):
        self.nodes = []

    def on_trial_result(self, iteration, trials, trial, result):
        if result.get("halts"):
            self.nodes.append(result["node"])
            if len(self.nodes) == len(trials):
                for node in self.nodes:
                    kill_node(node)


def trials_resume_on_new_nodes():
    killer = KillNodes()
    results = tune.Tuner(
        tune.with_resources(halt_after_a_checkpoint, {"cpu": 2}),
        tune_config=tune.TuneConfig(num_samples=2),
        run_config=tune.RunConfig(
            storage_path=STORAGE,
            verbose=0,
            callbacks=[killer],
            failure_config=tune.FailureConfig(max_failures=1),
        ),
    ).fit()
    assert len(set(killer.nodes)) == 2 and results.num_errors == 0
    assert all(each.metrics["resumed"] for each in results)
    assert not {each.metrics["node"] for each in results} & set(killer.nodes)


class StopAtReason(tune.Stopper):
    """Ends the sweep once `roost why` has a reason for its trial."""

    waiting = ()

    def __call__(self, trial_id, result):
        return False

    def stop_all(self):
        StopAtReason.waiting = StopAtReason.waiting or never_running()
        return bool(StopAtReason.waiting)


def a_pending_trial_has_a_reason():
    tune.Tuner(
        tune.with_resources(halt_after_a_checkpoint, {"gpu": 1}),
        run_config=tune.RunConfig(storage_path=STORAGE, verbose=0, stop=StopAtReason()),
    ).fit()
    assert [each["reason"] for each in StopAtReason.waiting] == ["NO_NODE_TYPE"]


trials_resume_on_new_nodes()
a_pending_trial_has_a_reason()
