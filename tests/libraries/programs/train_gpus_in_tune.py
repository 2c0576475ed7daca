"""Train inside Tune: a worker group waits with its reason until the cluster may have GPUs.

The GPUs are only declared. The workers train nothing, and report which devices they were given.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ray
import ray.train
from cluster import never_running, roost_json, wait_until
from ray import tune
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.tune.integration.ray_train import TuneReportCallback

RESULTS = str(Path("results").absolute())


class SharingBackend(Backend):
    """Like PyTorch's backend, it shows each worker the devices of all the workers on its node."""

    share_cuda_visible_devices = True


class SharingConfig(BackendConfig):
    backend_cls = SharingBackend


def loop():
    context = ray.train.get_context()
    given = {
        "node": ray.get_runtime_context().get_node_id(),
        "gpus": ray.get_gpu_ids(),
        "visible": os.environ["CUDA_VISIBLE_DEVICES"],
    }
    Path(RESULTS, f"worker-{context.get_world_rank()}.json").write_text(json.dumps(given))
    ray.train.report({"workers": context.get_world_size()})


def trial(config):
    DataParallelTrainer(
        loop,
        backend_config=SharingConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=config["workers"], use_gpu=True, resources_per_worker={"GPU": 2}
        ),
        run_config=ray.train.RunConfig(storage_path=RESULTS, callbacks=[TuneReportCallback()]),
    ).fit()


def add_gpus_once_asked_for():
    def group_waits():
        return [each for each in never_running() if each["kind"] == "group"]

    (wait,) = wait_until(group_waits, timeout_s=200, interval_s=1)
    file = json.loads(Path("cluster.yaml").read_text())
    file["available_node_types"]["gpu"] = {"resources": {"GPU": 4}, "max_workers": 2}
    Path("cluster.yaml").write_text(json.dumps(file))
    roost_json("apply", "cluster.yaml")
    return wait


ray.init()
with ThreadPoolExecutor() as threads:
    waited = threads.submit(add_gpus_once_asked_for)
    run = tune.RunConfig(storage_path=RESULTS)
    (result,) = tune.Tuner(trial, param_space={"workers": 3}, run_config=run).fit()
assert waited.result()["reason"] == "NO_NODE_TYPE", waited.result()
assert "GPU" in waited.result()["detail"]
assert (result.error, result.metrics["workers"]) == (None, 3)

by_node = {}
for path in Path(RESULTS).glob("worker-*.json"):
    worker = json.loads(path.read_text())
    by_node.setdefault(worker["node"], []).append(worker)
layouts = [
    sorted((each["gpus"], each["visible"]) for each in workers) for workers in by_node.values()
]
assert sorted(layouts, key=len) == [
    [([0, 1], "0,1")],
    [([0, 1], "0,1,2,3"), ([2, 3], "0,1,2,3")],
], layouts
