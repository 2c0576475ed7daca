"""Ray Data through the loss of a node, and then feeding Train."""

import os
import tempfile
import threading
from pathlib import Path

import numpy
import ray
import ray.data
import ray.train
from cluster import kill_node
from ray.experimental import get_object_locations
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

BLOCKS, ROWS_PER_BLOCK = 8, 50_000
ROWS = BLOCKS * ROWS_PER_BLOCK
folder = Path(tempfile.mkdtemp())


def node_id():
    return ray.get_runtime_context().get_node_id()


class Double:
    """Its fourth call kills its own node, which by then stores blocks of both stages."""

    calls = 0

    def __call__(self, batch):
        self.calls += 1
        if self.calls == 4 and not (folder / "killed").exists():
            (folder / "killed").write_text(node_id())
            kill_node(node_id())
            threading.Event().wait()
        return {"id": batch["id"] * 2}


def ids_of(dataset):
    return numpy.sort(numpy.concatenate([batch["id"] for batch in dataset.iter_batches()]))


def lost_blocks_and_actors_come_back():
    source = ray.data.range(ROWS, override_num_blocks=BLOCKS).materialize()
    refs = source.to_arrow_refs()
    (only_node,) = {node for at in get_object_locations(refs).values() for node in at["node_ids"]}
    doubled = source.map_batches(Double, compute=ray.data.ActorPoolStrategy(size=1)).materialize()
    assert (folder / "killed").read_text() == only_node
    assert (ids_of(doubled) == numpy.arange(0, 2 * ROWS, 2)).all()
    assert (ids_of(source) == numpy.arange(ROWS)).all()
    return doubled


def train():
    for epoch in range(2):
        numpy.save(folder / f"{epoch}-{os.getpid()}", ids_of(ray.train.get_dataset_shard("train")))


def each_worker_of_train_gets_an_equal_share(dataset):
    DataParallelTrainer(
        train,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(folder)),
        datasets={"train": dataset.map_batches(lambda batch: {"id": batch["id"] // 2})},
    ).fit()
    for epoch in range(2):
        shares = [numpy.load(file) for file in folder.glob(f"{epoch}-*.npy")]
        assert list(map(len, shares)) == [ROWS // 2] * 2
        assert (numpy.sort(numpy.concatenate(shares)) == numpy.arange(ROWS)).all()


each_worker_of_train_gets_an_equal_share(lost_blocks_and_actors_come_back())
