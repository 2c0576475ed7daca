"""Starts up and shuts down a replica's ASGI application, by the lifespan protocol."""

import asyncio
from typing import Any

from starlette.applications import Starlette
from starlette.types import ASGIApp, Message


class Lifespan:
    """An application's lifespan call, which runs as a task from start-up to shutdown."""

    def __init__(self, app: ASGIApp) -> None:
        # The application fills this at start-up, and each request's scope gets a copy.
        self.state: dict[str, Any] = {}
        self._to_app = asyncio.Queue[Message](maxsize=2)
        # None says that the application has returned.
        self._from_app = asyncio.Queue[Message | None](maxsize=3)
        self._error: BaseException | None = None
        self._task = asyncio.create_task(self._run(app))

    async def step(self, name: str) -> None:
        """Run `startup` or `shutdown`, and raise if it fails."""
        if self._task.done():
            return
        self._to_app.put_nowait({"type": f"lifespan.{name}"})
        answer = await self._from_app.get()
        if answer and answer["type"].endswith(".failed"):
            cause = answer.get("message", "").strip()
            raise RuntimeError(f"the ASGI application's {name} failed: {cause}")
        if self._error is not None:
            raise self._error

    async def _run(self, app: ASGIApp) -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": self.state}
        try:
            await app(scope, self._to_app.get, self._from_app.put)
        except BaseException as error:
            if self._task.cancelling():
                raise
            # By the protocol, an application that raises and reports no failure has no lifespan.
            # Starlette always has one, and raises like this if a middleware cannot be built.
            self._error = error if isinstance(app, Starlette) else None
        await self._from_app.put(None)
