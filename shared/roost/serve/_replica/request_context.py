"""What a request's code inherits from the request, and a context for work that requests share."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any

# The `multiplexed_model_id` of the request that the current code runs for.
model_id: contextvars.ContextVar[str] = contextvars.ContextVar("model_id", default="")

_constructor_context = contextvars.Context()
# An event loop holds its tasks only weakly.
_shared_tasks: set[asyncio.Task[None]] = set()


def remember_constructor() -> None:
    """Keep the current context for `start_shared`. A replica calls this in its constructor."""
    global _constructor_context
    _constructor_context = contextvars.copy_context()


def start_shared(work: Coroutine[Any, Any, None], for_model: str = "") -> asyncio.Task[None]:
    """Start a task that serves several requests, such as a batch or the loading of a model.

    Its remote calls are children of the replica's constructor. As children of a request, they would
    be cancelled with that request, and so fail the others.
    """
    context = _constructor_context.copy()
    context.run(model_id.set, for_model)
    _shared_tasks.add(task := asyncio.create_task(work, context=context))
    task.add_done_callback(_shared_tasks.discard)
    return task
