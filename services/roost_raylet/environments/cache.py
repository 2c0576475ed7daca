"""A node's cache of the parts of runtime environments: unpacked archives and packages."""

import asyncio
import contextlib
import itertools
import os
import shutil
from collections import OrderedDict
from collections.abc import Callable, Iterable
from pathlib import Path

from roost_raylet.background import Background
from roost_raylet.environments.builds import Build

# Takes the folder to make, and what to call when the log grows.
StartBuild = Callable[[str, Callable[[], None]], Build]


class Part:
    def __init__(self, key: str, folder: Path) -> None:
        self.key = key
        self.folder = folder
        self.mark = folder.with_name(f".{folder.name}")
        # The leases that wait for it, and the workers that run in it.
        self.users = 0
        self.size_bytes = 0
        self.build: Build | None = None
        # Once it is built, None; or else the log.
        self.failure: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self.watchers: set[Callable[[], None]] = set()

    @property
    def is_swept(self) -> bool:
        """Whether something has removed the part, or begun to, since it was built.

        Nothing ever reads its mark, so a sweep by age takes that no later than any of its files.
        """
        return not self.build and not (os.path.isdir(self.folder) and os.path.exists(self.mark))

    def tell_watchers(self) -> None:
        for watcher in self.watchers:
            watcher()


class PartCache:
    """Past its limit, the parts that were used longest ago go, but never one that is in use."""

    def __init__(self, folder: Path, limit_bytes: int, background: Background) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._background = background
        self._parts: OrderedDict[str, Part] = OrderedDict()
        # No folder's name is used twice, so a new build never meets the removal of an old one.
        self._numbers = itertools.count(1)

    def use(self, key: str, start: StartBuild) -> Part:
        """The part, which may still be building. The caller must release it."""
        if (part := self._parts.get(key)) and part.is_swept:
            # Its users keep what is left of it.
            del self._parts[key]
            if not part.users:
                self._remove(part)
        if (part := self._parts.get(key)) is None:
            part = Part(key, self._folder / f"{next(self._numbers)}-{key[:12]}")
            self._folder.mkdir(parents=True, exist_ok=True)
            part.build = start(str(part.folder), part.tell_watchers)
            self._parts[key] = part
            self._background.spawn(self._finish(part, part.build))
        part.users += 1
        return part

    def release(self, parts: Iterable[Part]) -> None:
        for part in parts:
            part.users -= 1
            if self._parts.get(part.key) is not part:
                if not (part.users or part.build):
                    self._remove(part)
                continue
            self._parts.move_to_end(part.key)
            if part.build and not part.users:
                del self._parts[part.key]
                part.build.kill()
        self._evict()

    def remove_all(self) -> None:
        """Begin to remove every part. The loop waits for its threads before it closes."""
        self._parts.clear()
        asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, self._folder, True)

    async def _finish(self, part: Part, build: Build) -> None:
        failure = await asyncio.shield(build.failure)
        if failure is None:
            part.size_bytes = await asyncio.to_thread(_mark_and_measure, part)
        part.build = None
        if failure is not None or self._parts.get(part.key) is not part:
            self._remove(part)
        part.failure.set_result(failure)
        self._evict()

    def _evict(self) -> None:
        excess_bytes = sum(part.size_bytes for part in self._parts.values()) - self._limit_bytes
        for part in list(self._parts.values()) if excess_bytes > 0 else ():
            if excess_bytes > 0 and not part.users:
                excess_bytes -= part.size_bytes
                self._remove(part)

    def _remove(self, part: Part) -> None:
        if self._parts.get(part.key) is part:
            del self._parts[part.key]
        self._background.spawn(asyncio.to_thread(_delete, part))


def _delete(part: Part) -> None:
    with contextlib.suppress(OSError):
        part.mark.unlink()
    shutil.rmtree(part.folder, ignore_errors=True)


def _mark_and_measure(part: Part) -> int:
    """Mark a part as built, and return the bytes that it takes on disk."""
    with contextlib.suppress(OSError):
        part.mark.touch()
    blocks = 0
    for parent, _, files in os.walk(part.folder):
        for name in (".", *files):
            with contextlib.suppress(OSError):
                blocks += os.lstat(os.path.join(parent, name)).st_blocks
    return blocks * 512
