"""Every call to a provider ends, and fails only with a `ProviderError`."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

import structlog

from roost_autoscaler.providers.interface import ProviderError

CALL_TIMEOUT_S = 120.0
MAX_CALLS_AT_ONCE = 16

T = TypeVar("T")

log = structlog.get_logger()


async def guarded(call: Awaitable[T]) -> T:
    """A provider's library can raise anything, or hang."""
    try:
        async with asyncio.timeout(CALL_TIMEOUT_S):
            return await call
    except ProviderError:
        raise
    except TimeoutError:
        raise ProviderError(f"the provider did not answer in {CALL_TIMEOUT_S:.0f} s") from None
    except Exception as error:
        log.exception("the provider raised an unexpected error")
        raise ProviderError(f"{type(error).__name__}: {error}") from None
