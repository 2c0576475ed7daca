"""Logs and snapshots that earlier versions wrote must open whole. Never change these fixtures.

Each folder under tests/fixtures/format-N has a log, as batches with a length before each; a
snapshot from its middle, as Redis holds it; and the facts at its end. A new format adds some.
"""

import gzip
import json
import struct
from pathlib import Path

import pytest

from roost.bus.leadership import take_leadership
from roost.bus.log import Log, parse_batch, unpack
from roost.bus.streams import Bus
from roost.core.fold import apply_batch
from roost.core.state import State
from roost.internal.snapshot_pb2 import SnapshotInfo

FOLDERS = sorted(Path(__file__).parents[1].glob("fixtures/format-*/*/"))


def batches(folder):
    data, at = gzip.decompress((folder / "log.gz").read_bytes()), 0
    while at < len(data):
        (size,) = struct.unpack_from(">I", data, at)
        yield parse_batch(data[at + 4 : (at := at + 4 + size)])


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


@pytest.mark.parametrize(
    "folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}/{folder.name}"
)
async def test_a_stored_log_and_snapshot_open(folder, redis_url):
    whole, bus = State(), await Bus.connect(redis_url, "stored")
    log, epoch = Log(bus), (await take_leadership(bus, "here")).epoch
    for batch in batches(folder):
        apply_batch(whole, batch)
        await log.append(batch, {})
    packed = (folder / "snapshot").read_bytes()
    info = SnapshotInfo(sequence=unpack(packed).sequence)
    await log.store_snapshot(epoch, info, packed)
    await log.trim(epoch, info)

    resumed = await log.start()
    assert 1 < resumed.sequence < whole.sequence
    await log.catch_up(resumed)
    await bus.close()
    assert facts(whole) == facts(resumed) == json.loads((folder / "facts.json").read_text())
