"""The error that every reader raises for a file that it cannot read."""

from roost.core.model.errors import InvalidInput


class Unreadable(InvalidInput):
    """A file cannot be read. `line` is None when the problem concerns the whole file."""

    def __init__(self, source: str, line: int | None, problem: str) -> None:
        super().__init__(f"{source}:{line}: {problem}" if line else f"{source}: {problem}")
        self.line = line
        self.problem = problem
