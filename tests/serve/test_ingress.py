"""Tests the ways to arrange a FastAPI application around an ingress class.

Annotations are text here, and the classes travel by value, as those of a script do.
"""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import AsyncIterable
from typing import Annotated

import cloudpickle
import pytest
from anyio.to_thread import current_default_thread_limiter
from fastapi import APIRouter, Depends, FastAPI, Header, Request
from pydantic import BaseModel
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import PlainTextResponse

from roost.serve._ingress.decorator import ingress, prepare_routes
from tests.serve.test_answering import ask, started

PEN = b'{"name": "pen"}'


class Item(BaseModel):
    name: str


@pytest.fixture
async def start():
    answerers = []

    async def start(cls):
        answerers.append(await started(cls))
        return functools.partial(ask, answerers[-1])

    yield start
    for answerer in answerers:
        await answerer.stop()


async def test_routes_that_join_the_application_after_the_class_get_the_instance(start):
    app, outer, inner, mounted = FastAPI(), APIRouter(), APIRouter(), FastAPI()

    @ingress(app)
    class Late:
        word = "late"

        @app.get("/both")
        @inner.get("/both")
        def both(self):
            return self.word

        @inner.post("/items")
        async def add(self, item: Item, request: Request) -> AsyncIterable[Item]:
            yield {"name": f"{self.word} {item.name} {request.method}", "secret": 1}

        @mounted.get("/word")
        def in_mount(self):
            return self.word

        def added(self, count: int):
            return self.word * count

    outer.include_router(inner, prefix="/in")
    app.include_router(outer, prefix="/v1")
    app.include_router(outer, prefix="/v2")
    app.mount("/sub", GZipMiddleware(mounted))
    app.add_api_route("/added", Late.added)
    get = await start(Late)
    for path in ("/both", "/v1/in/both", "/v2/in/both", "/sub/word", "/added?count=1"):
        assert await get(path) == (200, '"late"'), path
    assert await get("/v1/in/items", "POST", PEN) == (200, '{"name":"late pen POST"}\n')
    assert "self" not in (await get("/openapi.json"))[1]


@pytest.mark.parametrize("how", ["built", "wrapped"])
async def test_an_application_that_is_built_or_wrapped_still_has_its_methods_bound(start, how):
    router = APIRouter()

    class Shop:
        @router.get("/")
        def name(self):
            return type(self).__name__

    def build():
        app = FastAPI()
        app.include_router(router)
        return app

    get = await start(ingress(build if how == "built" else GZipMiddleware(build()))(Shop))
    assert await get("/") == (200, '"Shop"')


async def test_classes_that_share_a_late_router_keep_their_own_routes(start, capsys):
    app, router = FastAPI(), APIRouter()

    class Unused:
        @router.post("/")
        def name(self): ...

    def make(word):
        @ingress(app)
        class Same:
            @router.post("/")
            def name(self, item: Item):
                return f"{word} {item.name}"

        return Same

    classes = {word: make(word) for word in ("first", "second")}
    app.include_router(router)
    for word, cls in classes.items():
        get = await start(cls)
        assert await get("/", "POST", PEN) == (200, f'"{word} pen"')
    assert "Unused.name is no method of Same" in capsys.readouterr().err


async def test_a_subclass_overrides_and_adds_routes(start):
    app = FastAPI()

    @ingress(app)
    class Base:
        @app.post("/plain")
        def plain(self, item: Item):
            return f"base {item.name}"

        @app.get("/again")
        def again(self):
            return "base"

        @app.get("/old")
        def moved(self):
            return "base"

    class Child(Base):
        async def plain(self, item):
            return f"child of {super().plain(item)}"

        @app.get("/again")
        def again(self, count: int):
            return "child" * count

        @app.get("/new")
        def moved(self):
            return "child"

    get = await start(Child)
    assert await get("/plain", "POST", PEN) == (200, '"child of base pen"')
    answers = [(await get(path))[1] for path in ("/again?count=1", "/old", "/new")]
    assert answers == ['"child"', '"base"', '"child"']


async def test_every_kind_of_method_gets_its_own_first_argument(start):
    app = FastAPI()

    def shouted(method):
        @functools.wraps(method)
        def shout(*args, **kwargs):
            return method(*args, **kwargs).upper()

        return shout

    @ingress(app)
    class Kinds:
        @staticmethod
        @app.get("/static")
        def static(count: int):
            return count

        @classmethod
        @app.get("/class")
        def of_class(cls):
            return inspect.isclass(cls)

        @app.get("/wrapped")
        @shouted
        def wrapped(self, word: str):
            return word

        @app.get("/twice")
        def twice(self):
            return "get"

        @app.post("/twice")
        def twice(self):  # noqa: F811
            return "post"

    get = await start(Kinds)
    paths = ("/static?count=2", "/class", "/wrapped?word=a", "/twice")
    assert [json.loads((await get(path))[1]) for path in paths] == [2, True, "A", "get"]
    assert await get("/twice", "POST") == (200, '"post"')


async def test_dependencies_middleware_and_handlers_may_be_methods(start):
    app, router = FastAPI(), APIRouter()

    @ingress(app)
    class Shop:
        def __init__(self):
            self.seen = []

        def note(self, request: Request):
            self.seen.append(request.method)

        def user(self, content_type: Annotated[str, Header()]):
            return f"{type(self).__name__} {content_type}"

        @app.middleware("http")
        async def around(self, request, call_next):
            self.seen.append("around")
            return await call_next(request)

        @app.exception_handler(KeyError)
        def missing(self, request, error):
            return PlainTextResponse(" ".join(self.seen), 418)

        def open(self):
            self.seen.append("open")

        def bare(self, request):
            return PlainTextResponse(self.seen[0])

        @router.get("/user")
        def who(self, user: str = Depends(user)):
            return user

        @router.get("/fail")
        def fail(self):
            raise KeyError

    app.router.on_startup.append(Shop.open)
    app.add_route("/bare", Shop.bare)
    app.include_router(router, dependencies=[Depends(Shop.note)])
    get = await start(Shop)
    assert await get("/fail") == (418, "open around GET")
    assert await get("/user") == (200, '"Shop application/json"')
    assert await get("/bare") == (200, "open")


async def test_an_overridden_dependency_keeps_its_annotations(start):
    app = FastAPI()

    def real(): ...

    class Fake:
        def __init__(self, request: Request):
            self.verb = request.method

    @app.get("/")
    def verb(given=Depends(real)):  # noqa: B008
        return given.verb

    cls = ingress(app)()
    app.dependency_overrides[real] = Fake
    get = await start(cls)
    assert await get("/") == (200, '"GET"')


async def test_a_method_that_overrides_a_dependency_gets_the_instance(start):
    app = FastAPI()

    def user():
        return "nobody"

    @ingress(app)
    class Shop:
        owner = "Ada"

        def signed_in(self, request: Request):
            return f"{self.owner} {request.method}"

        @app.get("/")
        def greet(self, name=Depends(user)):  # noqa: B008
            return name

    app.dependency_overrides[user] = Shop.signed_in
    assert await (await start(Shop))("/") == (200, '"Ada GET"')


async def test_a_middleware_that_cannot_be_built_fails_the_start():
    app = FastAPI()
    app.add_middleware(GZipMiddleware, no_such_option=1)
    with pytest.raises(TypeError, match="no_such_option"):
        await started(ingress(app)())


async def test_plain_routes_have_threads_for_a_high_max_ongoing_requests(start):
    await start(ingress(FastAPI())())
    assert current_default_thread_limiter().total_tokens == 1000


def test_deploying_a_class_again_does_not_make_it_new_code():
    app, router = FastAPI(), APIRouter()

    @ingress(app)
    class Shop:
        @router.post("/")
        def add(self, item: Item, page: Annotated[int, Header()] = 0): ...

    def deployed():
        prepare_routes(Shop)
        cloudpickle.dumps(Shop)
        return cloudpickle.dumps(Shop)

    app.include_router(router)
    assert deployed() == deployed()
