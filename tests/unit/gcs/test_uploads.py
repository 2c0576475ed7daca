"""Tests which uploads the GCS keeps, with a real Redis and a clock that the test sets."""

from types import SimpleNamespace

import pytest

from roost.core.fold.demands import job_started
from roost.core.model.errors import InvalidInput, Refused
from roost.core.state.cluster import State
from roost.internal.types_pb2 import JobSpec
from roost.store.cluster_store import ClusterStore
from roost.store.jobs import uploads
from roost.store.leadership import take_leadership
from roost_gcs.jobs.uploads import (
    KEPT_UNDER_PRESSURE_S,
    KEPT_UNUSED_S,
    MIN_CHUNK_BYTES,
    UploadKeeper,
)


async def test_uploads_go_when_unused_and_the_oldest_of_those_makes_room(redis_url):
    store, state, clock = await ClusterStore.connect(redis_url, "c"), State(), SimpleNamespace(s=0)
    epoch = (await take_leadership(store, "here")).epoch
    keeper = UploadKeeper(store, state, epoch, lambda: 3 * MIN_CHUNK_BYTES, lambda: clock.s)

    async def kept():
        return [name for name in "abcd" if await uploads.find_upload(store, name)]

    ids = {name: await keeper.write("", 0, b"content", name) for name in "abc"}
    job_started(state, JobSpec(id="job", command=["true"], uploads={"gcs://a": ids["a"]}))
    with pytest.raises(Refused, match="these do not fit"):
        await keeper.write("", 0, b"content", "d")
    with pytest.raises(InvalidInput, match="at most 100 MiB"):
        await keeper.write(ids["c"], uploads.MAX_UPLOAD_BYTES, b"more", "c")

    clock.s += 1
    await keeper.find("b")
    clock.s += KEPT_UNDER_PRESSURE_S
    await keeper.write("", 0, b"content", "d")
    assert await kept() == ["a", "b", "d"]

    clock.s += KEPT_UNUSED_S
    await uploads.delete_upload(store, epoch - 1, ids["a"])
    await keeper.sweep()
    assert await kept() == ["a"] and list(await uploads.upload_sizes(store)) == [ids["a"]]
    assert [chunk async for chunk in uploads.read_upload(store, ids["a"])] == [b"content"]
    with pytest.raises(uploads.UploadGone):
        await anext(uploads.read_upload(store, ids["b"]))
    await store.close()
