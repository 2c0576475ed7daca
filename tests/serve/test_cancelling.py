"""A cancelled request keeps its place until its code has ended, so no config changes under it."""

import asyncio
import contextlib
import threading

import pytest
from fastapi import FastAPI
from starlette.responses import StreamingResponse

from roost.serve._http.answering import Answerer
from roost.serve._http.ingress import ingress
from roost.serve._user_code import UserCode
from tests.serve.test_answering import call, request


class Held:
    """Its code blocks a thread until the test lets it go."""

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
    user.target = held = Held()
    await held.outlasts(user.result_of("block", (), {}), cancels=2)


async def test_a_stream_that_is_cancelled_twice_ends_with_its_thread(user):
    user.target = held = Held()
    await held.outlasts(read(user.stream(user.items_of("endless", (), {}))), cancels=2)


@pytest.mark.parametrize("has_middleware", [False, True])
@pytest.mark.parametrize("path", ["/route", "/stream"])
async def test_a_request_whose_client_has_left_ends_with_its_thread(path, has_middleware):
    app, held = FastAPI(), Held()
    app.get("/route")(held.block)
    app.get("/stream")(lambda: StreamingResponse(held.endless()))
    if has_middleware:
        app.middleware("http")(lambda request, call_next: call_next(request))
    answerer = Answerer(ingress(app)()(), call)
    await answerer.start()
    await held.outlasts(read(answerer.answer(request(path))), cancels=1)
    await answerer.stop()
