"""The processes that answer questions about the past: how many run, and for how long."""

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
# A time slider asks again and again, and should not lose what a process has folded.
IDLE_KEPT_S = 120.0
# Half the limit of a message, which leaves room for what the GCS adds.
MAX_STATUS_BYTES = MAX_MESSAGE_BYTES // 2


# What a process folds for these serves the next question, so it finishes them even if the asker has
# gone. Otherwise a client with a short deadline would never get an answer. Any other question that
# is cancelled ends its process.
_KEEPS = (FrameKind.STATUS, FrameKind.WHY, FrameKind.TIMELINE)

Send = Callable[[bytes], Awaitable[None]]


class HistoryReaderPool:
    """Its methods raise `Refused` and `Unavailable`. See `_KEEPS` on cancelling."""

    def __init__(self, at_once: int = MAX_AT_ONCE) -> None:
        self._slots = asyncio.Semaphore(at_once)
        self._open = 0
        self._working: set[asyncio.Task[Refusal]] = set()
        self._idle: dict[_ReaderProcess, asyncio.Task[None]] = {}

    async def ask(self, kind: FrameKind, request: Message) -> bytes:
        replies: list[bytes] = []

        async def keep(reply: bytes) -> None:
            replies.append(reply)

        await self.stream(kind, request, keep)
        return replies[0]

    async def stream(self, kind: FrameKind, request: Message, send: Send) -> None:
        if self._open >= MAX_OPEN_QUESTIONS:
            message = f"{MAX_OPEN_QUESTIONS} questions about the past are open, which is the limit"
            raise Refused(RefusalCode.RESOURCE_EXHAUSTED, message)
        self._open += 1
        try:
            await self._slots.acquire()
            work = asyncio.create_task(self._work(frame(kind, request.SerializeToString()), send))
            self._working.add(work)
            work.add_done_callback(self._done)
            refusal = await (asyncio.shield(work) if kind in _KEEPS else work)
        finally:
            self._open -= 1
        if refusal.code:
            raise Refused(refusal.code, refusal.message)

    async def _work(self, question: bytes, send: Send) -> Refusal:
        historian = await self._take()
        refusal = await historian.answer(question, send)
        self._idle[historian] = asyncio.create_task(self._retire(historian))
        return refusal

    def _done(self, work: asyncio.Task[Refusal]) -> None:
        self._working.remove(work)
        self._slots.release()

    async def _take(self) -> "_ReaderProcess":
        while self._idle:
            historian, retiring = self._idle.popitem()
            retiring.cancel()
            if historian.is_alive:
                return historian
        return await _ReaderProcess.start()

    async def _retire(self, historian: "_ReaderProcess") -> None:
        """It is cancelled when the historian is taken again, and when the GCS stops."""
        try:
            await asyncio.sleep(IDLE_KEPT_S)
        finally:
            if self._idle.get(historian) is asyncio.current_task():
                del self._idle[historian]
                historian.end()
                await historian.ended()


class _ReaderProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        if process.stdin is None or process.stdout is None:
            raise ValueError("a historian needs both pipes")
        self._process, self._in, self._out = process, process.stdin, process.stdout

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
        try:
            self._in.write(question)
            while True:
                kind, length = FRAME_HEADER.unpack(await self._out.readexactly(FRAME_HEADER.size))
                body = await self._out.readexactly(length)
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
        self._in.close()
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
