"""The errors of Ray's that only its libraries raise or catch."""

from roost.exceptions import RayError
from roost.sdk.api.actors import ExitActor as AsyncioActorExit

__all__ = [
    "AsyncioActorExit",
    "OufOfBandObjectRefSerializationException",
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
