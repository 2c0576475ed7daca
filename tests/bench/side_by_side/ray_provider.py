"""Loaded by Ray's autoscaler: its provider of local processes, which here notes each launch."""

import time

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

from tests.bench.side_by_side.ray_clusters import LAUNCHES_FILE


class Provider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *args, **kwargs):
        called = time.time()
        with LAUNCHES_FILE.open("a") as launches:
            print(called, file=launches)
        return super().create_node_with_resources_and_labels(*args, **kwargs)
