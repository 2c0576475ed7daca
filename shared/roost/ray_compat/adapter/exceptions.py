"""The errors of Ray's that only its libraries and other packages raise or catch."""

from roost.exceptions import ObjectLostError, RayError, RaySystemError
from roost.sdk.api.actors import ExitActor as AsyncioActorExit

__all__ = [
    "AsyncioActorExit",
    "OufOfBandObjectRefSerializationException",
    "RayChannelError",
    "RayChannelTimeoutError",
    "ReferenceCountingAssertionError",
    "RpcError",
    "UserCodeException",
]


class UserCodeException(RayError):
    """Data wraps in this an error that came from the user's function."""


class RpcError(RayError):
    """Never raised: Tune catches it where Ray's GCS refuses a large value."""

    rpc_code: int | None = None


class OufOfBandObjectRefSerializationException(RayError):
    """Never raised: a reference may be pickled anywhere. The spelling is Ray's."""


class RayChannelError(RaySystemError):
    """Never raised: it belongs to compiled graphs."""


class RayChannelTimeoutError(RayChannelError, TimeoutError):
    """Never raised: it belongs to compiled graphs."""


class ReferenceCountingAssertionError(ObjectLostError, AssertionError):
    """Never raised: it reports a fault in Ray's own counting."""
