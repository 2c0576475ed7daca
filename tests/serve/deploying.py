"""Helpers and a probe deployment for the tests of Serve's controller and handles."""

import contextlib
import os
import sys
import threading

import roost
from roost import serve
from roost.util import list_named_actors, placement_group_table
from tests.support.driving import driving, node_id
from tests.support.waiting import wait_until

NO_CPU = {"num_cpus": 0}


@contextlib.contextmanager
def serving(cluster, **options):
    """Run a driver on the cluster, with Serve started and no proxy."""
    with driving(cluster, **options):
        serve.start(proxy_location="Disabled")
        yield


def delete_all():
    for name in serve.status().applications:
        serve.delete(name)


@serve.deployment(ray_actor_options=NO_CPU)
class Probe:
    """A deployment that reports its tag, process and node, and runs any function it is sent."""

    def __init__(self, tag="v1"):
        if tag == "broken":
            raise ValueError("the weights are missing")
        if tag == "exits":
            sys.exit("no such file")
        self.tag, self.config = tag, None

    def reconfigure(self, config):
        if config == "broken":
            raise ValueError("no such threshold")
        self.config = config

    def __call__(self):
        return self.tag

    def pid(self):
        return os.getpid()

    def node(self):
        return node_id()

    def call(self, function, *args):
        return function(self, *args)


def app_status(name="default"):
    return serve.status().applications[name]


def states_of(deployment="Probe", app="default"):
    return app_status(app).deployments[deployment].replica_states


def answers(method, count):
    """Call `method` until it has given `count` different answers, and return those."""
    seen = set()
    wait_until(lambda: seen.add(method.remote().result()) or len(seen) >= count, interval_s=0)
    return seen


def replica_names():
    names = (entry["name"] for entry in list_named_actors(all_namespaces=True))
    return {name for name in names if "#replica-" in name}


def living_groups():
    return [row for row in placement_group_table().values() if row["state"] != "REMOVED"]


def controller_pid():
    controller = roost.get_actor("SERVE_CONTROLLER_ACTOR", namespace="serve")
    return roost.get(controller.__ray_call__.remote(lambda _: os.getpid()))


class Load:
    """Steady requests from several threads, each of which has one under way."""

    def __init__(self, method, threads=4):
        self.results, self.errors = [], []
        self._method = method
        self._over = threading.Event()
        self._threads = [threading.Thread(target=self._send) for _ in range(threads)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.more()
        return self

    def __exit__(self, *_):
        self._over.set()
        for thread in self._threads:
            thread.join()

    def more(self, count=20):
        enough = len(self.results) + count
        wait_until(lambda: len(self.results) >= enough)

    def _send(self):
        while not self._over.wait(0.002):
            try:
                self.results.append(self._method.remote().result(timeout_s=60))
            except Exception as error:
                self.errors.append(error)
