"""Turns the errors that the GCS's gRPC handlers raise into standard gRPC statuses."""

import contextlib
from collections.abc import AsyncIterator

import grpc

from roost.core.decide import refusal_of
from roost.core.model.errors import InvalidInput, RefusalCode, Refused
from roost.rpc.call_errors import NO_LEADER_METADATA
from roost.rpc.server import Context
from roost.store.log_errors import Fenced, Trimmed
from roost.system.errors import Unavailable

# A status travels in a header, and gRPC drops one that is larger than 8 KiB.
_MAX_MESSAGE_CHARS = 600


@contextlib.asynccontextmanager
async def abort_on_refusal(context: Context) -> AsyncIterator[None]:
    """End the call with a status if the body raises a refusal or an error of the store."""
    try:
        yield
    except (Refused, InvalidInput) as error:
        refusal = refusal_of(error)
        metadata = NO_LEADER_METADATA if refusal.code == RefusalCode.UNAVAILABLE else ()
        message = refusal.message[:_MAX_MESSAGE_CHARS]
        await context.abort(grpc.StatusCode[refusal.code], message, metadata)
    except Trimmed as error:
        await context.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))
    except (Fenced, Unavailable) as error:
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
