"""Ray Data's operators across nodes, from a head with no workers, with small object stores."""

import os
import re
import tempfile
from pathlib import Path

import numpy
import pyarrow
import ray
import ray.data
from cluster import wait_until
from ray.experimental import get_object_locations, tqdm_ray

ROWS = 2000
MB = 10**6


def node_id():
    return ray.get_runtime_context().get_node_id()


class Scale:
    """Waits for the pool's other actors, so that each of them gets a block."""

    def __init__(self, folder, actors):
        self.folder, self.actors = Path(folder), actors

    def __call__(self, batch):
        (self.folder / str(os.getpid())).touch()
        wait_until(lambda: len(list(self.folder.iterdir())) == self.actors, timeout_s=200)
        return batch | {"scaled": batch["id"] * 3, "node": [node_id()] * len(batch["id"])}


def large_blocks(count, block_bytes, on_block=lambda number: None):
    """Return a dataset with one row for each block: an array that is filled with its number."""

    def make(batch):
        (number,) = batch["id"]
        on_block(number)
        return {"data": numpy.full((1, block_bytes), number, numpy.uint8)}

    return ray.data.range(count, override_num_blocks=count).map_batches(make)


def files_go_through_a_pool_on_two_nodes():
    folder = tempfile.mkdtemp()
    numbers = ray.data.range(ROWS, override_num_blocks=4)
    numbers.map(lambda row: row | {"key": row["id"] % 5}).write_parquet(folder)
    source = ray.data.read_parquet(folder).repartition(6).materialize()
    scaled = source.map_batches(
        Scale,
        fn_constructor_args=(tempfile.mkdtemp(), 3),
        compute=ray.data.ActorPoolStrategy(size=3, max_tasks_in_flight_per_actor=1),
    ).materialize()
    rows = scaled.take_all()
    assert sorted(row["scaled"] for row in rows) == list(range(0, 3 * ROWS, 3))
    assert len({row["node"] for row in rows} - {node_id()}) > 1
    return scaled


def shuffles_keep_every_row(table):
    sums = table.groupby("key", num_partitions=2).sum("id").take_all()
    assert {row["key"]: row["sum(id)"] for row in sums} == {
        key: sum(range(key, ROWS, 5)) for key in range(5)
    }
    shuffled = table.random_shuffle(seed=1).materialize()
    ids = [row["id"] for row in shuffled.take_all()]
    assert ids != sorted(ids) == list(range(ROWS))
    assert [row["id"] for row in shuffled.sort("id").take_all()] == list(range(ROWS))


def a_slice_travels_without_its_table():
    rows = ray.put(pyarrow.table({"id": numpy.arange(MB)}).slice(5, 10))
    assert get_object_locations([rows])[rows]["object_size"] < 2000
    assert ray.get(rows)["id"].to_pylist() == list(range(5, 15))


def a_reader_that_pauses_has_some_blocks_ahead_and_not_all():
    """By the pause it has read more than the limit, so Data must have heard of freed blocks."""
    made, count, pause_at = Path(tempfile.mkdtemp()), 60, 20
    blocks = large_blocks(count, MB, lambda number: (made / str(number)).touch())
    limits = blocks.context.execution_options
    limits.resource_limits = limits.resource_limits.copy(object_store_memory=16 * MB)
    numbers = []
    for batch in blocks.iter_batches(batch_size=None, prefetch_batches=0):
        numbers.append(int(batch["data"][0, 0]))
        if len(numbers) == pause_at:
            wait_until(lambda: len(list(made.iterdir())) >= pause_at + 4, timeout_s=100)
            # These tasks take the CPUs in turn with any that Data would go on submitting.
            for _ in range(10):
                ray.get(ray.remote(node_id).remote())
        assert len(list(made.iterdir())) <= len(numbers) + 25
    assert sorted(numbers) == list(range(count))


def more_than_the_stores_hold_goes_to_disk():
    count = int(ray.cluster_resources()["object_store_memory"] * 1.2) // (8 * MB)
    stored = large_blocks(count, 8 * MB).materialize()
    assert re.search(r"Spilled to disk: [1-9]", stored.stats()), stored.stats()
    totals = stored.map_batches(lambda batch: {"total": [batch["data"].sum(dtype=int)]})
    assert sorted(row["total"] for row in totals.take_all()) == [n * 8 * MB for n in range(count)]


def a_workers_progress_bar_is_drawn_by_the_driver():
    @ray.remote
    def count():
        tqdm_ray.tqdm(total=7, desc="counting", flush_interval_s=0).update(7)

    ray.get(count.remote())
    wait_until(lambda: tqdm_ray.instance().bar_groups)


shuffles_keep_every_row(files_go_through_a_pool_on_two_nodes())
a_slice_travels_without_its_table()
a_reader_that_pauses_has_some_blocks_ahead_and_not_all()
more_than_the_stores_hold_goes_to_disk()
a_workers_progress_bar_is_drawn_by_the_driver()
