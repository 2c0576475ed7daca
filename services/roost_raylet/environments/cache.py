"""Caches the artifacts of runtime environments on this node's disk.

An artifact is an unpacked archive or a virtual environment. Leases that need the same one share its
build and its folder. The cache creates and deletes folders only under its own.
"""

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
from roost_raylet.environments.fetches import Fetch

# Starts a build, given the folder to make and what to call when the log grows.
StartBuild = Callable[[str, Callable[[], None]], Build | Fetch]


class Artifact:
    """One unpacked archive or virtual environment, which may still be building."""

    def __init__(self, key: str, folder: Path) -> None:
        self.key = key
        self.folder = folder
        # An empty file beside the folder, which is made when the build has succeeded.
        self.marker = folder.with_name(f".{folder.name}")
        # How many leases wait for it, and how many workers run in it.
        self.users = 0
        self.size_bytes = 0
        # Set while it is being built.
        self.build: Build | Fetch | None = None
        # Resolves when the build ends: to None if it succeeded, and otherwise to its log.
        self.failure: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        # Called whenever the build's log grows.
        self.watchers: set[Callable[[], None]] = set()

    @property
    def is_missing(self) -> bool:
        """True if something has removed the built artifact, or has begun to.

        Nothing ever reads its marker, so a cleaner that goes by age removes that no later than any
        of its files.
        """
        return not self.build and not (os.path.isdir(self.folder) and os.path.exists(self.marker))

    def notify_watchers(self) -> None:
        for watcher in self.watchers:
            watcher()


class ArtifactCache:
    """The artifacts by key. Past the size limit, the least recently used idle ones are removed."""

    def __init__(self, folder: Path, limit_bytes: int, background: Background) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._background = background
        self._artifacts: OrderedDict[str, Artifact] = OrderedDict()
        # No folder's name is used twice, so a new build never meets the removal of an old one.
        self._numbers = itertools.count(1)

    def use(self, key: str, start: StartBuild) -> Artifact:
        """Return the artifact with this key, starting its build if need be. The caller must release
        it.
        """
        artifact = self._artifacts.get(key)
        if artifact and artifact.is_missing:
            # The artifact's users keep what is left of it, and later ones get a new build.
            del self._artifacts[key]
            if not artifact.users:
                self._remove(artifact)
            artifact = None
        if artifact is None:
            artifact = Artifact(key, self._folder / f"{next(self._numbers)}-{key[:12]}")
            self._folder.mkdir(parents=True, exist_ok=True)
            artifact.build = start(str(artifact.folder), artifact.notify_watchers)
            self._artifacts[key] = artifact
            self._background.spawn(self._finish(artifact, artifact.build))
        artifact.users += 1
        return artifact

    def release(self, artifacts: Iterable[Artifact]) -> None:
        """Count one user fewer of each artifact. A build that nobody waits for is killed."""
        for artifact in artifacts:
            artifact.users -= 1
            if self._artifacts.get(artifact.key) is not artifact:
                if not (artifact.users or artifact.build):
                    self._remove(artifact)
                continue
            self._artifacts.move_to_end(artifact.key)
            if artifact.build and not artifact.users:
                del self._artifacts[artifact.key]
                artifact.build.kill()
        self._evict()

    def remove_all(self) -> None:
        """Begin to remove every artifact. The loop waits for its threads before it closes."""
        self._artifacts.clear()
        asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, self._folder, True)

    async def _finish(self, artifact: Artifact, build: Build | Fetch) -> None:
        """Wait for a build, keep or remove what it made, and wake its users."""
        failure = await asyncio.shield(build.failure)
        if failure is None:
            artifact.size_bytes = await asyncio.to_thread(_mark_and_measure, artifact)
        artifact.build = None
        if failure is not None or self._artifacts.get(artifact.key) is not artifact:
            self._remove(artifact)
        artifact.failure.set_result(failure)
        self._evict()

    def _evict(self) -> None:
        """Remove idle artifacts, least recently used first, until the cache is within its limit."""
        excess_bytes = (
            sum(artifact.size_bytes for artifact in self._artifacts.values()) - self._limit_bytes
        )
        for artifact in list(self._artifacts.values()):
            if excess_bytes <= 0:
                break
            if not artifact.users:
                excess_bytes -= artifact.size_bytes
                self._remove(artifact)

    def _remove(self, artifact: Artifact) -> None:
        if self._artifacts.get(artifact.key) is artifact:
            del self._artifacts[artifact.key]
        self._background.spawn(asyncio.to_thread(_delete, artifact))


def _delete(artifact: Artifact) -> None:
    with contextlib.suppress(OSError):
        artifact.marker.unlink()
    shutil.rmtree(artifact.folder, ignore_errors=True)


def _mark_and_measure(artifact: Artifact) -> int:
    """Mark an artifact as built, and return the bytes that it takes on disk."""
    with contextlib.suppress(OSError):
        artifact.marker.touch()
    blocks = 0
    for parent, _, files in os.walk(artifact.folder):
        for name in (".", *files):
            with contextlib.suppress(OSError):
                blocks += os.lstat(os.path.join(parent, name)).st_blocks
    return blocks * 512
