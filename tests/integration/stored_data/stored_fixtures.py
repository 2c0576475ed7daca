"""Writes and reads the fixtures of stored data. CONTRIBUTING.md says when to add one.

python -m tests.integration.stored_data.stored_fixtures log|cluster|programs|rayservice PATH
"""

import base64
import functools
import gzip
import importlib.metadata
import json
import os
import shutil
import string
import struct
import sys
from pathlib import Path
from unittest import mock

import redis

import roost
from roost import serve
from roost.core.model.causes import provider_says
from roost.core.model.quantities import to_amounts
from roost.core.snapshot import capture
from roost.internal.reports_pb2 import AutoscalerReport, Observation, Proposal, Report
from roost.protocol import JobOptions
from roost.sdk.driver import lifecycle
from roost.store.log import LOG_FORMAT, pack, parse_batch
from tests.support.control_client import Control, cluster_file, shape
from tests.support.driving import driving
from tests.support.manifests import group
from tests.support.redis import running_redis
from tests.support.sample_history import cluster_of
from tests.support.sandbox import Cluster, end_all
from tests.support.waiting import wait_until

CLUSTER_FILE = cluster_file({"resources": {"CPU": 1}}, cluster_name="stored")
RAY_CLUSTER = {
    "apiVersion": "ray.io/v1",
    "kind": "RayCluster",
    "metadata": {"name": "stored"},
    "spec": {"headGroupSpec": {"template": group("head", "1")["template"]}},
}
# What a resumed cluster reads. The rest of a state directory is made anew, or is secret.
_STATE_DIR_FILES = ("format", "spec.pb", "cluster-id", "head-port", "log-mark")
_LENGTH = struct.Struct(">I")
PYTHON = "{}.{}".format(*sys.version_info)
# Every process of a cluster that is being stored runs this first. Jobs and pickled code then name
# links in the cluster's temporary folder, and not the checkout, the environment or the machine.
_SITE_CUSTOMIZE = """
import socket, sys
socket.gethostname = lambda: "stored"
for folder, link in {links!r}.items():
    sys.path[:] = [link + at[len(folder):] if at.startswith(folder) else at for at in sys.path]
"""
_MODEL = """
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0})
class Model:
    def __init__(self, word):
        self.word = word

    def reconfigure(self, config):
        self.config = config

    def __call__(self, request):
        return [self.word, self.config]

def build(args):
    return Model.bind(args["word"])
"""


def read_log(folder, parse=parse_batch):
    data, at = gzip.decompress((folder / "log.gz").read_bytes()), 0
    while at < len(data):
        (size,) = _LENGTH.unpack_from(data, at)
        yield parse(data[at + _LENGTH.size : (at := at + _LENGTH.size + size)])


def facts(state):
    """Return the parts of a state that a log's fixture records, as JSON data."""

    def of(table, tell):
        return {id: tell(record) for id, record in sorted((table.live | table.past).items())}

    return {
        "sequence": state.sequence,
        "nodes": of(state.nodes, lambda node: [node.state, node.resources.amounts]),
        "instances": of(state.instances, lambda each: [each.state, each.node_type.name]),
        "jobs": of(state.jobs, lambda job: job.state),
        "actors": of(state.actors, lambda actor: [actor.state, actor.node_id, actor.restarts]),
        "groups": of(state.groups, lambda group: [group.state, sorted(group.placed)]),
        "backlogs": {id: [each.wanted, len(each.leases)] for id, each in state.backlogs.items()},
        "waiting": sorted(demand.id for queue in state.queues.values() for demand in queue),
    }


def write_log(folder):
    """Write a fixture of a log and its snapshot.

    For a new kind of event, add steps that cause it.
    """
    cluster = cluster_of(w={"resources": {"CPU": 2}, "max_workers": 2})
    cluster.group("ring", [{"CPU": 2}] * 2)
    cluster.wait(1)
    delay = Observation(instance_id="w-1", delayed=provider_says("its image is being pulled"))
    proposal = Proposal(sequence=cluster.state.sequence, deferred_groups=["ring"])
    cluster.send(Report(autoscaler=AutoscalerReport(observations=[delay], proposal=proposal)))
    snapshot = pack(capture(cluster.state))
    cluster.wait(15)
    cluster.join("by-hand", to_amounts({"licence": 1}))
    cluster.submit("tried", {"licence": 1}, retries=1)
    cluster.wait(1)
    cluster.crash("by-hand")
    cluster.wait(7)
    cluster.actor("lacking", {"licence": 1})
    cluster.call(unschedule_actor="lacking")
    cluster.call(end_job={"id": "tried", "cancelled": True})
    cluster.call(delete_job="tried")
    head = next(node for node in cluster.state.nodes.live.values() if node.info.head)
    cluster.call(start_job={"id": "raised", "home_id": head.id})
    cluster.call(end_job={"id": "raised"})
    cluster.call(end_job={"id": "raised", "failure": {"code": "DRIVER_RAISED", "text": "OSError"}})
    cluster.actor("victim", {}, preemptible=True)
    cluster.warn("victim")
    cluster.warn("victim", stays=True)
    cluster.warn("victim")
    cluster.wait(11)
    cluster.join("small", to_amounts({"seat": 1}))
    cluster.actor("seated", {"seat": 1}, preemptible=True)
    cluster.actor("urgent", {"seat": 1}, priority=1)
    cluster.wait(12)
    cluster.remove("ring")
    for name in ("first", "second", "third"):
        cluster.actor(name, {"CPU": 1}, preemptible=True)
    cluster.kill("second")
    cluster.wait(320)

    stored = b""
    for batch in cluster.log:
        batch.format, batch.epoch = LOG_FORMAT, 1
        stored += _LENGTH.pack(batch.ByteSize()) + batch.SerializeToString()
    folder.mkdir(parents=True)
    (folder / "log.gz").write_bytes(gzip.compress(stored, mtime=0))
    (folder / "snapshot").write_bytes(snapshot)
    (folder / "facts.json").write_text(json.dumps(facts(cluster.state)) + "\n")


def write_cluster(start, path):
    """Store a cluster's state directory and Redis keys as a power cut after `start` leaves them."""
    with running_redis() as url, redis.Redis.from_url(url, protocol=2) as client:
        cluster = Cluster()
        try:
            cluster.env["ROOST_REDIS_URL"] = url
            private = _hide_folders(cluster)
            start(cluster)
            end_all(cluster, 9)
            stored = {
                "python": PYTHON,
                "libraries": web_libraries(),
                "home": {
                    name: (cluster.state_dir / name).read_bytes() for name in _STATE_DIR_FILES
                },
                "redis": [words for key in sorted(client.keys()) for words in _writes(client, key)],
            }
        finally:
            cluster.close()
    for data in [*stored["home"].values(), *map(b"".join, stored["redis"])]:
        assert not [text for text in [*private, cluster.token] if text.encode() in data], data
    text = json.dumps(stored, default=lambda data: base64.b64encode(data).decode())
    path.parent.mkdir(exist_ok=True)
    with path.open("xb") as file:
        file.write(gzip.compress(text.encode(), mtime=0))


def web_libraries():
    """Return the versions of the libraries whose objects a FastAPI ingress is pickled with."""
    return {name: importlib.metadata.version(name) for name in ("fastapi", "pydantic", "starlette")}


def read_cluster(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def load_cluster(path, state_dir, url):
    """Fill an empty state directory and Redis. Return the Python that its actors need."""
    stored = read_cluster(path)
    state_dir.mkdir()
    for name, content in stored["home"].items():
        (state_dir / name).write_bytes(base64.b64decode(content))
    (state_dir / "redis-url").write_text(url)
    (state_dir / "token").write_text(os.urandom(24).hex())
    with redis.Redis.from_url(url) as client:
        for words in stored["redis"]:
            client.execute_command(*map(base64.b64decode, words))
    return stored["python"]


def run_programs(cluster):
    """Start a cluster and run `stored_program.py` on it, plainly and then under `--as-ray`."""
    cluster.up(CLUSTER_FILE)
    (folder := cluster.folder / "code").mkdir()
    script = shutil.copy(Path(__file__).with_name("stored_program.py"), folder)
    for words in ([script, "plain"], ["--as-ray", script, "as-ray", "ray"]):
        done = cluster.roost("run", *words, cwd=folder, timeout=300)
        assert done.returncode == 0, done.stderr


def run_rayservice(cluster):
    """Start a cluster from a RayService whose application is imported from a `working_dir`."""
    (folder := cluster.folder / "code").mkdir()
    (folder / "model.py").write_text(_MODEL)
    application = {
        "name": "imported",
        "import_path": "model:build",
        "args": {"word": "built"},
        "runtime_env": {"working_dir": "code"},
        "deployments": [{"name": "Model", "user_config": {"size": 1}}],
    }
    config = {"http_options": {"port": 0}, "applications": [application]}
    spec = {"serveConfigV2": json.dumps(config), "rayClusterConfig": RAY_CLUSTER["spec"]}
    cluster.up(RAY_CLUSTER | {"kind": "RayService", "spec": spec}, "--local")
    wait_until(lambda: serve_status(cluster)["applications"]["imported"]["status"] == "RUNNING", 90)


def serve_status(cluster):
    done = cluster.roost("serve", "status", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def _hide_folders(cluster):
    """Make the cluster's processes reach their code through links. Return the folders hidden."""
    folders = dict.fromkeys([sys.prefix, sys.base_prefix, str(Path(roost.__file__).parents[2])])
    (site := cluster.folder / "site").mkdir()
    links = {folder: str(site / str(number)) for number, folder in enumerate(folders)}
    for folder, link in links.items():
        os.symlink(folder, link)
    (site / "sitecustomize.py").write_text(_SITE_CUSTOMIZE.format(links=links))
    cluster.env["PYTHONPATH"] = str(site)
    return list(folders)


def _give_lasting_work(cluster):
    """Start a cluster with a job, a group, and an actor and an application of a standard class."""
    cluster.up(CLUSTER_FILE)
    control = Control(cluster.address, cluster.token)
    control.CreateGroup(bundles=[shape(CPU=1)], name="kept")
    control.SubmitJob(job_id="said", command=["echo", "said before"])
    list(control.ReadJobOutput(job_id="said", follow=True))
    with (
        mock.patch.object(lifecycle, "_job_options", return_value=JobOptions()),
        driving(cluster, namespace="stored"),
    ):
        lasting = {"lifetime": "detached", "max_restarts": -1, "num_cpus": 0}
        greeter = roost.remote(name="greeter", **lasting)(string.Template).remote("hello $who")
        roost.get(greeter.__ray_ready__.remote())
        serve.start(proxy_location="Disabled")
        deployment = serve.deployment(string.Template, ray_actor_options={"num_cpus": 0})
        serve.run(deployment.bind("serving $who"))


def _writes(client, key):
    """Return the commands that recreate a key. DUMP's form would depend on Redis's version."""
    kind = client.type(key)
    # The leader's key would lapse, and the list of services fills again.
    if client.ttl(key) in range(60) or key.endswith(b":services"):
        return []
    if kind == b"stream":
        entries = client.xrange(key)
        return [[b"XADD", key, id, *sum(fields.items(), ())] for id, fields in entries]
    if kind == b"hash":
        return [[b"HSET", key, *pair] for pair in client.hgetall(key).items()]
    if kind == b"list":
        return [[b"RPUSH", key, entry] for entry in client.lrange(key, 0, -1)]
    if kind == b"zset":
        members = client.zrange(key, 0, -1, withscores=True)
        return [[b"ZADD", key, repr(score).encode(), member] for member, score in members]
    return [[b"SET", key, client.get(key)]]


if __name__ == "__main__":
    writers = {
        "log": write_log,
        "cluster": functools.partial(write_cluster, _give_lasting_work),
        "programs": functools.partial(write_cluster, run_programs),
        "rayservice": functools.partial(write_cluster, run_rayservice),
    }
    writers[sys.argv[1]](Path(sys.argv[2]))
