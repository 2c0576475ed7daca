"""Takes the manual's picture of the dashboard: python -m tests.browser.screenshot [FILE]"""

import contextlib
import sys
import time
from pathlib import Path

from tests.browser.chromium import Tab, running_chromium
from tests.support.sandbox import Cluster

PICTURE = Path(__file__).parents[2] / "docs/operating/dashboard.png"
SIZE = {"width": 1280, "height": 1100}
CLUSTER = """
cluster_name: research
max_workers: 8
head_node_type: head
available_node_types:
  head: {resources: {CPU: 8, memory: 32Gi}, price: 0.38}
  cpu: {resources: {CPU: 8, memory: 32Gi}, max_workers: 4, price: 0.38}
  gpu: {resources: {CPU: 16, GPU: 4, memory: 192Gi}, max_workers: 2, price: 5.67}
"""
PROGRAM = """
import time
import roost
from roost.util import placement_group
from roost.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Inside

Gi = 2**30
roost.init()

@roost.remote(num_cpus=2, num_gpus=1, memory=24 * Gi)
class Trainer: pass

@roost.remote(num_cpus=1, num_gpus=0.5, memory=16 * Gi)
class Embedder: pass

@roost.remote(num_cpus=2, num_gpus=0.75, memory=20 * Gi)
def evaluate(): time.sleep(3600)

@roost.remote(num_cpus=6, memory=12 * Gi, label_selector={"ray.io/node-group": "head"})
def tokenize(): time.sleep(3600)

bundle = {"CPU": 6, "GPU": 2, "memory": 64 * Gi}
group = placement_group([bundle] * 2, "STRICT_SPREAD", name="finetune")
roost.get(group.ready())
held = [Trainer.options(scheduling_strategy=Inside(group)).remote() for _ in range(3)]
time.sleep(3)
held += [Embedder.remote() for _ in range(3)] + [tokenize.remote()]
time.sleep(3)
held += [evaluate.remote() for _ in range(14)]
time.sleep(4)
placement_group([{"CPU": 8, "GPU": 4}] * 3, "STRICT_SPREAD", name="pretrain")
print("ready", flush=True)
time.sleep(3600)
"""
FAILING_PROGRAM = """
import roost

@roost.remote
def parse(shard):
    print(f"reading shard {shard}")
    return int("n/a" if shard == 17 else shard)

roost.get([parse.remote(shard) for shard in range(40)])
"""


@contextlib.contextmanager
def busy_cluster():
    with contextlib.closing(Cluster()) as cluster:
        cluster.up(CLUSTER, "--dashboard")
        cluster.run(sys.executable, cluster.write("ingest.py", FAILING_PROGRAM).name)
        driver = cluster.spawn(sys.executable, cluster.write("train.py", PROGRAM).name)
        if not driver.stdout.readline():
            raise RuntimeError(driver.stderr.read())
        yield cluster


def main(picture):
    with busy_cluster() as cluster, running_chromium() as browser:
        page = Tab(browser, cluster.started["dashboard"]["link"], viewport=SIZE).page
        page.get_by_text("MAX_WORKERS").first.wait_for()
        # Let the nodes measure their use.
        time.sleep(4)
        page.screenshot(path=picture)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else PICTURE)
