"""The errors that Serve raises, under Ray Serve's names."""

from roost.exceptions import TaskCancelledError

__all__ = [
    "BackPressureError",
    "DeploymentUnavailableError",
    "RayServeException",
    "RequestCancelledError",
]


class RayServeException(Exception):
    """The base of Serve's errors.

    Serve raises this class itself for an application, deployment or method that does not exist.
    """

    @property
    def message(self) -> str:
        """The error's text."""
        return str(self)


class BackPressureError(RayServeException):
    """The caller's queue for a deployment is full, so the request was not sent."""

    def __init__(self, num_queued_requests: int, max_queued_requests: int) -> None:
        super().__init__(num_queued_requests, max_queued_requests)

    def __str__(self) -> str:
        return (
            "the request was dropped due to backpressure: every replica is busy "
            f"(num_queued_requests={self.args[0]}, max_queued_requests={self.args[1]})"
        )


class DeploymentUnavailableError(RayServeException):
    """The deployment has no replica, and has failed to start one."""


class RequestCancelledError(RayServeException, TaskCancelledError):
    """The request was cancelled before its result arrived, as by the response's `cancel()`."""


def __dir__() -> list[str]:
    return __all__
