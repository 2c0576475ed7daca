"""The messages in which a process tells its raylet where its threads and coroutines are."""

from roost.protocol.records import Message, Record


class CallStack(Record):
    """One thread or coroutine, or several at one place. It is as `Stack` in the public API."""

    name: str
    # Each call with whether it is Roost's own, the outermost first.
    frames: list[tuple[str, str, int, bool]]
    omitted_frames: int
    holds_gil: bool
    count: int = 1


class AskStacks(Message):
    """Asks a driver or worker for its OwnStacks. It cannot answer while a call keeps the GIL."""

    number: int


class OwnStacks(Message):
    """Answers the AskStacks with this number."""

    number: int
    pid: int
    threads: list[CallStack]
    coroutines: list[CallStack]
