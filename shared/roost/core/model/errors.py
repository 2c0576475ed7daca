"""How the core says no."""


class Refused(Exception):
    """A request that cannot be carried out. `code` is the name of a gRPC status code."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class InvalidInput(ValueError):
    """A user's value is wrong. The message names the value and what would be right."""


class InvariantError(Exception):
    """A bug in Roost. Raised explicitly, because `python -O` strips `assert`."""
