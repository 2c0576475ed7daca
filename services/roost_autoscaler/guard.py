"""Wraps each call to a provider, so that it ends in time and fails only with `ProviderError`.

The reconciler and the offline operations make all their calls through `guarded`.
"""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

import structlog

from roost.core.explain.cause_words import cause_words
from roost.internal.causes_pb2 import Cause
from roost_autoscaler.providers.interface import ProviderError

CALL_TIMEOUT_S = 120.0
MAX_CALLS_AT_ONCE = 16

T = TypeVar("T")

log = structlog.get_logger()


class ProviderTimedOut(ProviderError):
    """A call to a provider took longer than `CALL_TIMEOUT_S`."""

    def __init__(self) -> None:
        self.cause = Cause(code=Cause.PROVIDER_TIMED_OUT, duration_ms=round(CALL_TIMEOUT_S * 1000))
        super().__init__(cause_words(self.cause))


def cause_of_error(error: ProviderError) -> Cause:
    """Return a provider's error as the cause that is reported to the GCS."""
    if isinstance(error, ProviderTimedOut):
        return error.cause
    return Cause(code=Cause.PROVIDER_SAYS, text=str(error))


async def guarded(call: Awaitable[T]) -> T:
    """Await a provider's call under a timeout, since its library may hang or raise anything."""
    try:
        async with asyncio.timeout(CALL_TIMEOUT_S):
            return await call
    except ProviderError:
        raise
    except TimeoutError:
        raise ProviderTimedOut from None
    except Exception as error:
        log.exception("the provider raised an unexpected error")
        raise ProviderError(f"{type(error).__name__}: {error}") from None
