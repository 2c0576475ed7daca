"""The errors of the state API, with Ray's names."""

__all__ = ["RayStateApiException", "ServerUnavailable"]


class RayStateApiException(Exception):
    """The cluster refused a question, or its arguments are wrong."""


class ServerUnavailable(RayStateApiException):
    """The cluster could not be found, or did not answer in time."""


def __dir__() -> list[str]:
    return __all__
