"""Tune's schedulers, a searcher, and a sweep that is stopped and restored."""

import os
import random
import tempfile
from pathlib import Path

import numpy
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from ray.tune.search import ConcurrencyLimiter, Searcher

STORAGE = os.path.abspath("results")
STEPS = 6


def fit(name, trainable, space, run=None, **options):
    return tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(metric="score", mode="max", **options),
        run_config=tune.RunConfig(name=name, storage_path=STORAGE, verbose=0, **(run or {})),
    ).fit()


def climb(config, table=None):
    """Report a score that rises by `slope` at each step, going on from a checkpoint if any."""
    done = 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            done = int(Path(folder, "step").read_text())
    facts = {
        "resumed_at": done,
        "node": ray.get_runtime_context().get_node_id(),
        "table": 0 if table is None else int(table.sum()),
        "draws": f"{random.random()} {numpy.random.rand()}",
    }
    for step in range(done + 1, STEPS + 1):
        if step == 3 and config["slope"] == 2 and Path(STORAGE, "broken").exists():
            raise RuntimeError("a planned failure")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            metrics = {"score": config["slope"] * step, "step": step, **facts}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def asha_stops_the_worst_trial():
    # This comes before `init`, so the table is stored by the hook that `init` runs.
    trainable = tune.with_parameters(climb, table=numpy.ones(100_000))
    scheduler = ASHAScheduler(time_attr="step", max_t=STEPS, grace_period=2, reduction_factor=2)
    space = {"slope": tune.grid_search([6, 5, 4, 3, 2, 1])}
    results = fit("asha", trainable, space, scheduler=scheduler, max_concurrent_trials=4)
    last = {each.config["slope"]: each.metrics for each in results}
    assert results.get_best_result().metrics["score"] == 6 * STEPS
    assert last[1]["step"] < STEPS
    assert {each["table"] for each in last.values()} == {100_000}
    assert ray.get_runtime_context().get_node_id() not in {each["node"] for each in last.values()}
    # Workers that are forked from one template must not share its random numbers.
    assert len({draw for each in last.values() for draw in each["draws"].split()}) == 2 * len(last)


class Climber(tune.Trainable):
    def setup(self, config):
        self.score = 0

    def step(self):
        self.score += self.config["slope"]
        return {"score": self.score}

    def save_checkpoint(self, folder):
        return {"score": self.score}

    def load_checkpoint(self, saved):
        self.score = saved["score"]

    def reset_config(self, config):
        self.config, self.score = config, 0
        return True


def pbt_copies_the_best_trial():
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"slope": [100]},
        quantile_fraction=0.5,
        synch=True,
    )
    space, run = {"slope": tune.grid_search([1, 100])}, {"stop": {"training_iteration": 4}}
    results = fit("pbt", Climber, space, run, scheduler=scheduler, reuse_actors=True)
    assert [each.metrics["score"] for each in results] == [400, 400]


class Doubling(Searcher):
    """Suggests twice the best slope so far, so it needs each result before its next suggestion."""

    best = 0.5

    def suggest(self, trial_id):
        return {"slope": self.best * 2}

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.best = result["config/slope"]

    def save(self, path):
        Path(path).write_text(str(self.best))


def a_searcher_sees_each_result():
    searcher = ConcurrencyLimiter(Doubling(metric="score", mode="max"), 1)
    results = fit("search", climb, {}, search_alg=searcher, num_samples=3)
    assert [each.config["slope"] for each in results] == [1, 2, 4]


def a_sweep_is_restored_in_a_new_job():
    Path(STORAGE, "broken").touch()
    assert fit("restored", climb, {"slope": tune.grid_search([1, 2])}).num_errors == 1
    Path(STORAGE, "broken").unlink()
    ray.shutdown()
    results = tune.Tuner.restore(f"{STORAGE}/restored", climb, resume_errored=True).fit()
    last = {each.config["slope"]: each.metrics for each in results}
    assert [(last[slope]["resumed_at"], last[slope]["step"]) for slope in (1, 2)] == [
        (0, STEPS),
        (2, STEPS),
    ]


asha_stops_the_worst_trial()
pbt_copies_the_best_trial()
a_searcher_sees_each_result()
a_sweep_is_restored_in_a_new_job()
