"""Workloads on Ray's libraries. Both systems load them from the same wheel.

Each has a new cluster. The driver's own imports are not timed, and its workers' are.
"""

import time
from pathlib import Path

from tests.bench.timing import seconds_of

TRIALS = 200
TRAIN_WORKERS = 2
DATA_BYTES, DATA_BLOCKS, ROW_BYTES = 2 * 10**9, 40, 8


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


def data_pipelines_s(trial):
    """Time a pipeline on Parquet files, with new workers, and then on numbers that tasks make.

    The files are written first, untimed and uncompressed. The second run has little to start and
    nothing to decode, so it mostly shows what it costs to pass blocks through the object store.
    """
    import numpy
    import pyarrow.parquet
    import ray.data

    rows, blocks = trial.count(DATA_BYTES // ROW_BYTES), max(trial.count(DATA_BLOCKS), 2)
    (folder := Path("numbers").absolute()).mkdir()
    for block in range(blocks):
        ids = numpy.arange(rows * block // blocks, rows * (block + 1) // blocks)
        table, file = pyarrow.table({"id": ids}), folder / f"{block}.parquet"
        pyarrow.parquet.write_table(table, file, compression="none", use_dictionary=False)
    return [
        seconds_of(lambda: _run_pipeline(ray.data.read_parquet(str(folder)), rows)),
        seconds_of(lambda: _run_pipeline(ray.data.range(rows, override_num_blocks=blocks), rows)),
    ]


def _run_pipeline(numbers, rows):
    """Pass every block through a task and an actor to the driver, which checks their sum.

    The batches are Arrow tables. With NumPy's, Data would spend most of the time inferring each
    column's type from its elements, on either system.
    """
    import pyarrow.compute
    import ray.data

    def double(batch):
        return pyarrow.table({"id": pyarrow.compute.multiply(batch["id"], 2)})

    class AddOne:
        def __call__(self, batch):
            return pyarrow.table({"id": pyarrow.compute.add(batch["id"], 1)})

    doubled = numbers.map_batches(double, batch_format="pyarrow")
    # With the same resources as the tasks, the actor would take over their stage.
    one_actor = ray.data.ActorPoolStrategy(size=1)
    odd = doubled.map_batches(AddOne, batch_format="pyarrow", compute=one_actor, num_cpus=0.5)
    assert sum(int(batch["id"].sum()) for batch in odd.iter_batches(batch_size=None)) == rows**2
