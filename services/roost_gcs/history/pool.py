"""Starts, reuses and stops the child processes that answer a GCS's questions about the past."""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable

from google.protobuf.message import Message

from roost.core.model.errors import RefusalCode, Refused
from roost.internal.calls_pb2 import Refusal
from roost.rpc.message_limits import MAX_MESSAGE_BYTES
from roost.system.errors import Unavailable
from roost_gcs.history.frames import FRAME_HEADER, FrameKind, frame

MAX_AT_ONCE = 2
MAX_OPEN_QUESTIONS = 32
# An idle process is kept this long, as a time slider asks again and again and should not lose what
# has been folded.
_IDLE_TIMEOUT_S = 120.0
# This is half the limit of a message, which leaves space for what the GCS adds.
MAX_STATUS_BYTES = MAX_MESSAGE_BYTES // 2


# What a process folds for these serves the next question, so it finishes them even if the asker has
# gone. Otherwise a client with a short deadline would never get an answer. Any other question that
# is cancelled ends its process.
_FINISHED_IF_CANCELLED = (FrameKind.STATUS, FrameKind.WHY, FrameKind.TIMELINE, FrameKind.COST)

Send = Callable[[bytes], Awaitable[None]]


class HistoryReaderPool:
    """Up to `at_once` reader processes, started on demand.

    Its methods raise `Refused` and `Unavailable`. `_FINISHED_IF_CANCELLED` says what cancelling
    does.
    """

    def __init__(self, at_once: int = MAX_AT_ONCE) -> None:
        self._slots = asyncio.Semaphore(at_once)
        self._open_questions = 0
        self._working: set[asyncio.Task[Refusal]] = set()
        self._idle: dict[_ReaderProcess, asyncio.Task[None]] = {}

    async def ask(self, kind: FrameKind, request: Message) -> bytes:
        """Return the serialized reply to a question that has just one."""
        replies: list[bytes] = []

        async def keep(reply: bytes) -> None:
            replies.append(reply)

        await self.stream(kind, request, keep)
        return replies[0]

    async def stream(self, kind: FrameKind, request: Message, send: Send) -> None:
        """Ask a question once a process is free, and pass each serialized reply to `send`."""
        if self._open_questions >= MAX_OPEN_QUESTIONS:
            message = f"{MAX_OPEN_QUESTIONS} questions about the past are open, which is the limit"
            raise Refused(RefusalCode.RESOURCE_EXHAUSTED, message)
        self._open_questions += 1
        try:
            await self._slots.acquire()
            work = asyncio.create_task(self._work(frame(kind, request.SerializeToString()), send))
            self._working.add(work)
            work.add_done_callback(self._on_work_done)
            refusal = await (asyncio.shield(work) if kind in _FINISHED_IF_CANCELLED else work)
        finally:
            self._open_questions -= 1
        if refusal.code:
            raise Refused(refusal.code, refusal.message)

    async def _work(self, question: bytes, send: Send) -> Refusal:
        reader = await self._take_reader()
        refusal = await reader.answer(question, send)
        self._idle[reader] = asyncio.create_task(self._stop_when_idle(reader))
        return refusal

    def _on_work_done(self, work: asyncio.Task[Refusal]) -> None:
        self._working.remove(work)
        self._slots.release()

    async def _take_reader(self) -> "_ReaderProcess":
        while self._idle:
            reader, idle_timer = self._idle.popitem()
            idle_timer.cancel()
            if reader.is_alive:
                return reader
        return await _ReaderProcess.start()

    async def _stop_when_idle(self, reader: "_ReaderProcess") -> None:
        """Stop a reader after the idle timeout, or when this is cancelled as the GCS stops.

        It is also cancelled when the reader is taken again, which is then left running.
        """
        try:
            await asyncio.sleep(_IDLE_TIMEOUT_S)
        finally:
            if self._idle.get(reader) is asyncio.current_task():
                del self._idle[reader]
                reader.end()
                await reader.ended()


class _ReaderProcess:
    """One child process that runs `roost_gcs.history.reader`, and the pipes to it."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        if process.stdin is None or process.stdout is None:
            raise ValueError("a reader needs both pipes")
        self._process, self._stdin, self._stdout = process, process.stdin, process.stdout

    @classmethod
    async def start(cls) -> "_ReaderProcess":
        command = sys.executable, "-P", "-m", "roost_gcs.history.reader"
        pipe = asyncio.subprocess.PIPE
        try:
            return cls(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe))
        except OSError as error:
            raise Unavailable(f"cannot start to read the history: {error.strerror}") from None

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    async def answer(self, question: bytes, send: Send) -> Refusal:
        """Send a question, pass on its replies, and return the refusal that ends them.

        That is empty on success. Any error or cancellation kills the process, as its replies are
        then half read.
        """
        try:
            self._stdin.write(question)
            while True:
                kind, length = FRAME_HEADER.unpack(
                    await self._stdout.readexactly(FRAME_HEADER.size)
                )
                body = await self._stdout.readexactly(length)
                if kind == FrameKind.END:
                    return Refusal.FromString(body)
                await send(body)
        except asyncio.IncompleteReadError:
            self.end()
            raise Unavailable("the process that read the history has died") from None
        except BaseException:
            self.end()
            raise

    async def ended(self) -> None:
        await self._process.wait()

    def end(self) -> None:
        self._stdin.close()
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
