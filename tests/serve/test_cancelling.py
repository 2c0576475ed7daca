"""Tests that a cancelled request keeps its slot, and so its config, until its code has ended."""

import asyncio
import contextlib
import threading

import pytest
from fastapi import FastAPI
from starlette.responses import StreamingResponse

from roost.serve._ingress.decorator import ingress
from roost.serve._replica.http_handler import HttpHandler
from roost.serve._replica.user_code import UserCode
from tests.serve.test_answering import call, request


class Blocker:
    """User code that blocks a thread until the test sets `go`."""

    def __init__(self):
        self.begun, self.go = threading.Event(), threading.Event()

    def block(self):
        self.begun.set()
        self.go.wait(60)

    def endless(self):
        while True:
            self.block()
            yield ""

    async def outlasts(self, work, cancels):
        """Check that `work`, though cancelled, ends only once the blocked thread has."""
        task = asyncio.create_task(work)
        await asyncio.to_thread(self.begun.wait, 60)
        try:
            for _ in range(cancels):
                task.cancel()
                assert not (await asyncio.wait([task], timeout=0.05))[0]
        finally:
            self.go.set()
        await asyncio.wait([task], timeout=60)
        assert task.cancelled()


async def read(items):
    async with contextlib.aclosing(items):
        return [item async for item in items]


@pytest.fixture(scope="module")
def user():
    return UserCode(print)


async def test_a_call_that_is_cancelled_twice_ends_with_its_thread(user):
    user.target = blocker = Blocker()
    await blocker.outlasts(user.result_of("block", (), {}), cancels=2)


async def test_a_stream_that_is_cancelled_twice_ends_with_its_thread(user):
    user.target = blocker = Blocker()
    await blocker.outlasts(read(user.stream(user.items_of("endless", (), {}))), cancels=2)


@pytest.mark.parametrize("has_middleware", [False, True])
@pytest.mark.parametrize("path", ["/route", "/stream"])
async def test_a_request_whose_client_has_left_ends_with_its_thread(path, has_middleware):
    app, blocker = FastAPI(), Blocker()
    app.get("/route")(blocker.block)
    app.get("/stream")(lambda: StreamingResponse(blocker.endless()))
    if has_middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))
    http_handler = HttpHandler(ingress(app)()(), call)
    await http_handler.start()
    await blocker.outlasts(read(http_handler.handle(request(path))), cancels=1)
    await http_handler.stop()
