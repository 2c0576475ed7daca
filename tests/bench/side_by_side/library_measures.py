"""Workloads on Ray's libraries. Both systems load them from the same wheel.

Each has a new cluster. The driver's own imports are not timed, and its workers' are.
"""

import time
from pathlib import Path

from tests.bench.timing import seconds_of

TRIALS = 200
TRAIN_WORKERS = 2


def sweep_s(trial):
    """Time a grid of trials that each report once, from `fit` to its return."""
    from ray import tune

    def report_once(config):
        tune.report({"score": config["number"]})

    numbers = list(range(trial.count(TRIALS)))
    tuner = tune.Tuner(
        report_once,
        param_space={"number": tune.grid_search(numbers)},
        run_config=tune.RunConfig(storage_path=str(Path("results").absolute()), verbose=0),
    )
    fit_s = seconds_of(tuner.fit)
    assert sorted(each.metrics["score"] for each in tuner.get_results()) == numbers
    return fit_s


def training_start_s(trial):
    """Time from `fit` until every PyTorch worker has entered the training loop."""
    import ray.train
    from ray.train.torch import TorchTrainer

    folder = Path.cwd()

    def note_the_time():
        rank = ray.train.get_context().get_world_rank()
        (folder / f"began-{rank}").write_text(str(time.time()))

    trainer = TorchTrainer(
        note_the_time,
        scaling_config=ray.train.ScalingConfig(num_workers=TRAIN_WORKERS),
        run_config=ray.train.RunConfig(storage_path=str(folder / "results")),
    )
    started = time.time()
    trainer.fit()
    began = [float((folder / f"began-{rank}").read_text()) for rank in range(TRAIN_WORKERS)]
    return max(began) - started
