"""Tests how a home serves one of its processes."""

import asyncio
from unittest import mock

from roost import protocol as p
from roost_raylet.background import Background
from roost_raylet.clients.client import Client

OBJECT = "owner@there:1/object"
LARGE = p.Value(blob="owner@there:1/blob", node="other@there:2")


async def test_a_copy_that_is_dropped_as_it_arrives_does_not_leave_its_reader_waiting():
    owner_died = p.failed(p.Failure.OWNER_DIED, "the object's owner is gone")
    home, sent = mock.MagicMock(me="me@here:1", background=Background()), asyncio.Queue()
    home.objects.when_ready.side_effect = lambda object_id, on_ready: on_ready(object_id, LARGE)
    home.blobs.has.return_value, home.blobs.local_value.return_value = False, None
    home.blobs.fetch = mock.AsyncMock(side_effect=[LARGE, owner_died])
    link = mock.Mock(send=sent.put_nowait)
    Client(home, link, mock.Mock())
    link.on_messages([p.AddRef(OBJECT), p.Watch([OBJECT], fetch=True)])
    async with asyncio.timeout(10):
        while not (ready := await sent.get()).value.failure:
            pass
    assert ready == p.Ready(OBJECT, owner_died)
