"""Writes and reads the fixtures of stored data. docs/stored-data.md says when to add one.

python -m tests.integration.stored_fixtures log|cluster PATH
"""

import base64
import gzip
import json
import os
import string
import struct
import sys
from pathlib import Path
from unittest import mock

import redis

import roost
from roost import serve
from roost.core.snapshot import capture
from roost.internal.reports_pb2 import AutoscalerReport, Observation, Proposal, Report
from roost.protocol import JobOptions
from roost.sdk.driver import lifecycle
from roost.store.log import LOG_FORMAT, pack, parse_batch
from tests.integration.control import Control, cluster_file, shape
from tests.integration.driving import driving
from tests.integration.test_resume import end_all
from tests.support.redis import running_redis
from tests.support.sandbox import Cluster
from tests.unit.history.nights import cluster_of

CLUSTER_FILE = cluster_file({"resources": {"CPU": 1}}, cluster_name="stored")
# What a resumed cluster reads. The rest of a state directory is made anew, or is secret.
_STATE_DIR_FILES = ("format", "spec.pb", "cluster-id", "head-port", "log-mark")
_LENGTH = struct.Struct(">I")


def read_log(folder):
    data, at = gzip.decompress((folder / "log.gz").read_bytes()), 0
    while at < len(data):
        (size,) = _LENGTH.unpack_from(data, at)
        yield parse_batch(data[at + _LENGTH.size : (at := at + _LENGTH.size + size)])


def facts(state):
    def of(table, tell):
        return {id: tell(record) for id, record in sorted((table.live | table.past).items())}

    return {
        "sequence": state.sequence,
        "nodes": of(state.nodes, lambda node: [node.state, node.room.free]),
        "instances": of(state.instances, lambda each: [each.state, each.node_type.name]),
        "jobs": of(state.jobs, lambda job: job.state),
        "actors": of(state.actors, lambda actor: [actor.state, actor.node_id, actor.restarts]),
        "groups": of(state.groups, lambda group: [group.state, sorted(group.placed)]),
        "backlogs": {id: [each.wanted, len(each.leases)] for id, each in state.backlogs.items()},
        "waiting": sorted(demand.id for queue in state.queues.values() for demand in queue),
    }


def write_log(folder):
    """For a new kind of event, add the steps that lead to it."""
    cluster = cluster_of(w={"resources": {"CPU": 2}, "max_workers": 2})
    cluster.group("ring", [{"CPU": 2}] * 2)
    cluster.wait(1)
    delay = Observation(instance_id="w-1", delayed="its image is being pulled")
    proposal = Proposal(sequence=cluster.state.sequence, deferred_groups=["ring"])
    cluster.send(Report(autoscaler=AutoscalerReport(observations=[delay], proposal=proposal)))
    snapshot = pack(capture(cluster.state))
    cluster.wait(15)

    stored = b""
    for batch in cluster.log:
        batch.format, batch.epoch = LOG_FORMAT, 1
        stored += _LENGTH.pack(batch.ByteSize()) + batch.SerializeToString()
    folder.mkdir(parents=True)
    (folder / "log.gz").write_bytes(gzip.compress(stored, mtime=0))
    (folder / "snapshot").write_bytes(snapshot)
    (folder / "facts.json").write_text(json.dumps(facts(cluster.state)) + "\n")


def write_cluster(path):
    """A real cluster's state directory and Redis keys, as a power cut leaves them."""
    with running_redis() as url, redis.Redis.from_url(url, protocol=2) as client:
        cluster = Cluster()
        try:
            cluster.up(CLUSTER_FILE, env={"ROOST_REDIS_URL": url})
            _give_lasting_work(cluster)
            end_all(cluster, 9)
            stored = {
                "python": "{}.{}".format(*sys.version_info),
                "home": {
                    name: (cluster.state_dir / name).read_bytes() for name in _STATE_DIR_FILES
                },
                "redis": [words for key in sorted(client.keys()) for words in _writes(client, key)],
            }
        finally:
            cluster.close()
    text = json.dumps(stored, default=lambda data: base64.b64encode(data).decode())
    path.parent.mkdir(exist_ok=True)
    with path.open("xb") as file:
        file.write(gzip.compress(text.encode(), mtime=0))


def load_cluster(path, state_dir, url):
    """Fill an empty state directory and Redis. Return the Python version that its actors need."""
    stored = json.loads(gzip.decompress(path.read_bytes()))
    state_dir.mkdir()
    for name, content in stored["home"].items():
        (state_dir / name).write_bytes(base64.b64decode(content))
    (state_dir / "redis-url").write_text(url)
    (state_dir / "token").write_text(os.urandom(24).hex())
    with redis.Redis.from_url(url) as client:
        for words in stored["redis"]:
            client.execute_command(*map(base64.b64decode, words))
    return stored["python"]


def _give_lasting_work(cluster):
    """Its classes are the standard library's and its job has no folders, so it names no path."""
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
    """As commands, since the form that DUMP gives depends on the version of Redis."""
    kind = client.type(key)
    # The leader's key would lapse, and the list of services fills again.
    if client.ttl(key) in range(60) or key.endswith(b":services"):
        return []
    if kind == b"stream":
        entries = client.xrange(key)
        return [[b"XADD", key, id, *sum(fields.items(), ())] for id, fields in entries]
    if kind == b"hash":
        return [[b"HSET", key, *pair] for pair in client.hgetall(key).items()]
    if kind == b"zset":
        members = client.zrange(key, 0, -1, withscores=True)
        return [[b"ZADD", key, repr(score).encode(), member] for member, score in members]
    return [[b"SET", key, client.get(key)]]


if __name__ == "__main__":
    {"log": write_log, "cluster": write_cluster}[sys.argv[1]](Path(sys.argv[2]))
