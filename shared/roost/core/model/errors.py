"""The exceptions that the core raises: for a refused call, a user's bad value, and a bug."""

from enum import StrEnum


class RefusalCode(StrEnum):
    """The gRPC status codes with which Roost refuses a request, by name."""

    ABORTED = "ABORTED"
    ALREADY_EXISTS = "ALREADY_EXISTS"
    DATA_LOSS = "DATA_LOSS"
    FAILED_PRECONDITION = "FAILED_PRECONDITION"
    INTERNAL = "INTERNAL"
    INVALID_ARGUMENT = "INVALID_ARGUMENT"
    NOT_FOUND = "NOT_FOUND"
    OUT_OF_RANGE = "OUT_OF_RANGE"
    RESOURCE_EXHAUSTED = "RESOURCE_EXHAUSTED"
    UNAVAILABLE = "UNAVAILABLE"
    UNIMPLEMENTED = "UNIMPLEMENTED"


class Refused(Exception):
    """A request that cannot be carried out. `code` is the name of a gRPC status code."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class InvalidInput(ValueError):
    """A user's value is wrong. The message names the value and what would be right."""


class InvariantError(Exception):
    """A bug in Roost. Raised explicitly, because `python -O` strips `assert`."""
