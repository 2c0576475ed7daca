"""Tests how a replica answers HTTP, in this process.

Classes are pickled first, as for a replica.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import datetime
import inspect
import json
import pickle
import sys
from collections.abc import AsyncIterable

import cloudpickle
import numpy
import pytest
from fastapi import APIRouter, BackgroundTasks, Depends, FastAPI, HTTPException, Request
from pydantic import BaseModel
from starlette.responses import Response, StreamingResponse

from roost.serve._common.http_messages import HttpRequest
from roost.serve._ingress.decorator import ingress, prepare_routes
from roost.serve._replica.http_handler import HttpHandler
from roost.serve.exceptions import BackPressureError


class Item(BaseModel):
    name: str


@dataclasses.dataclass
class Point:
    x: int


async def call(function, *args):
    result = function(*args)
    return await result if inspect.isawaitable(result) else result


async def started(cls, *args):
    prepare_routes(cls)
    http_handler = HttpHandler(pickle.loads(cloudpickle.dumps(cls))(*args), call)
    await http_handler.start()
    return http_handler


def request(path, method="GET", body=b"", root_path=""):
    path, _, query = path.partition("?")
    scope = {"type": "http", "asgi": {"spec_version": "2.4"}, "method": method, "path": path}
    scope |= {"root_path": root_path, "query_string": query.encode()}
    return HttpRequest(scope | {"headers": [(b"content-type", b"application/json")]}, body)


async def ask(http_handler, *args, **kwargs):
    chunks = [chunk async for chunk in http_handler.handle(request(*args, **kwargs))]
    assert [chunk.last for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    return chunks[0].status, b"".join(chunk.body for chunk in chunks).decode()


@pytest.mark.parametrize(
    ("result", "kind", "body"),
    [
        (None, "text/plain", ""),
        (b"raw", "text/plain", "raw"),
        ("é", "text/plain; charset=utf-8", "é"),
        ({"a": [1, 2.5]}, "application/json", '{"a":[1,2.5]}'),
        (7, "application/json", "7"),
        ([numpy.arange(2), numpy.float32(1.5)], "application/json", "[[0,1],1.5]"),
        ([Item(name="a"), Point(1), {3}], "application/json", '[{"name":"a"},{"x":1},[3]]'),
        ({datetime.date(2026, 1, 2): numpy.int8(1)}, "application/json", '{"2026-01-02":1}'),
        (Response("<p>", media_type="text/html"), "text/html; charset=utf-8", "<p>"),
    ],
)
async def test_a_result_becomes_one_chunk(result, kind, body):
    (chunk,) = [each async for each in HttpHandler(lambda _: result, call).handle(request("/"))]
    assert (chunk.status, chunk.body.decode(), chunk.last) == (200, body, True)
    assert dict(chunk.headers)[b"content-type"].decode() == kind


async def test_a_handler_may_leave_out_the_request():
    class Plain:
        def __call__(self):
            return "method"

    assert await ask(await started(Plain), "/") == (200, "method")
    assert await ask(HttpHandler(lambda: "function", call), "/") == (200, "function")


@pytest.mark.parametrize(
    ("target", "logged"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: sys.exit(1), "SystemExit"),
        (object(), "object needs __call__ or @ingress"),
    ],
)
async def test_an_exception_is_a_500_whose_cause_is_only_logged(target, logged, capsys):
    assert await ask(HttpHandler(target, call), "/a") == (500, "Internal Server Error")
    assert logged in capsys.readouterr().err


async def test_backpressure_further_on_is_a_503():
    app = FastAPI()

    @app.get("/")
    async def full():
        raise BackPressureError(1, 1)

    for http_handler in (HttpHandler(full, call), await started(ingress(app)())):
        assert (await ask(http_handler, "/"))[0] == 503
        await http_handler.stop()


async def test_a_stream_that_breaks_has_no_last_chunk():
    async def items():
        yield "one"
        await go.wait()
        raise ValueError

    go, chunks = asyncio.Event(), HttpHandler(items, call).handle(request("/"))
    assert (await anext(chunks))[2:] == (b"one", False)
    go.set()
    assert [chunk async for chunk in chunks] == []


async def test_a_stream_waits_for_its_reader_and_stops_with_it():
    made = []

    async def endless():
        while True:
            made.append(1)
            yield bytes(2**16)

    chunks = HttpHandler(lambda: StreamingResponse(endless()), call).handle(request("/"))
    await anext(chunks)
    for _ in range(100):
        await asyncio.sleep(0)
    assert len(made) == 2
    await chunks.aclose()
    assert len(asyncio.all_tasks()) == 1


def shop():
    @contextlib.asynccontextmanager
    async def lifespan(_):
        yield {"opened": True}
        print("closed")

    app, admin = FastAPI(lifespan=lifespan), APIRouter(prefix="/admin")
    app.state.currency = "EUR"

    @app.get("/free")
    def free(request: Request):
        return [request.state.opened, app.state.currency, request.app is app]

    class Base:
        @app.get("/inherited")
        def inherited(self):
            return self.owner

    class Shop(Base):
        def __init__(self, owner):
            self.owner = owner

        @app.post("/items/{id}", status_code=201)
        @app.put("/items/{id}")
        async def add(self, id: int, item: Item, tag: str = Depends(lambda: "new")) -> Item:
            if not id:
                raise HTTPException(404, "no such item")
            return {"name": f"{self.owner} {id} {item.name} {tag}", "secret": 1}

        @admin.post("/rename")
        def rename(self, item: Item, tasks: BackgroundTasks):
            tasks.add_task(setattr, self, "owner", item.name)

        @app.get("/lines")
        async def lines(self) -> AsyncIterable[Item]:
            yield {"name": self.owner, "secret": 1}

    app.include_router(admin, prefix="/v1")
    made, late = ingress(app)(Shop), APIRouter()

    @late.post("/late")
    def echo(item: Item):
        return item.name

    app.include_router(late)
    return made


async def test_fastapi_routes_get_the_instance(capsys):
    http_handler, item = await started(shop(), "ann"), b'{"name": "pen"}'
    assert await ask(http_handler, "/items/3", "POST", item) == (201, '{"name":"ann 3 pen new"}')
    assert (await ask(http_handler, "/s/items/3", "PUT", item, root_path="/s"))[0] == 200
    assert await ask(http_handler, "/items/0", "PUT", item) == (404, '{"detail":"no such item"}')
    assert (await ask(http_handler, "/items/x", "PUT", item))[0] == 422
    assert await ask(http_handler, "/free") == (200, '[true,"EUR",true]')
    assert await ask(http_handler, "/lines") == (200, '{"name":"ann"}\n')
    assert await ask(http_handler, "/v1/admin/rename", "POST", item) == (200, "null")
    assert await ask(http_handler, "/inherited") == (200, '"pen"')
    assert await ask(http_handler, "/late", "POST", item) == (200, '"pen"')
    _, schema = await ask(http_handler, "/openapi.json")
    assert "/v1/admin/rename" in json.loads(schema)["paths"]
    assert "self" not in schema
    await http_handler.stop()
    assert capsys.readouterr().out == "closed\n"


async def test_classes_that_share_an_application_keep_their_own_routes():
    app = FastAPI()

    @ingress(app)
    class First:
        @app.get("/")
        def name(self):
            return "first"

    @ingress(app)
    class Second:
        @app.get("/")
        def name(self):
            return "second"

    for cls in (First, Second):
        http_handler = await started(cls)
        assert await ask(http_handler, "/") == (200, f'"{cls.__name__.lower()}"')
        await http_handler.stop()


async def bare(scope, receive, send):
    assert scope["type"] == "http"
    await Response("bare")(scope, receive, send)


class BuildsItsOwn:
    def __serve_build_asgi_app__(self):
        return bare


@pytest.mark.parametrize("cls", [ingress(bare)(), ingress(lambda: bare)(), ingress()(BuildsItsOwn)])
async def test_any_asgi_application_will_do(cls):
    http_handler = await started(cls)
    assert await ask(http_handler, "/") == (200, "bare")
    await http_handler.stop()


async def test_a_failed_startup_raises_its_cause():
    @contextlib.asynccontextmanager
    async def lifespan(_):
        raise OSError("no weights")
        yield

    with pytest.raises(RuntimeError, match=r"(?s)startup failed.*no weights"):
        await started(ingress(FastAPI(lifespan=lifespan))())


def test_misuse_of_ingress_is_named():
    app = FastAPI()
    with pytest.raises(ValueError, match="has a __call__ method"):
        ingress(app)(type("Both", (), {"__call__": print}))
    with pytest.raises(ValueError, match="goes on a class"):
        ingress(app)(print)
    with pytest.raises(TypeError, match=r"write @ingress\(app\) above Item"):
        ingress(Item)
    with pytest.raises(ValueError, match="needs an application"):
        ingress()()
