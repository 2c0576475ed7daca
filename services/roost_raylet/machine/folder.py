"""Makes, repairs and removes a raylet's private folder, with its unix socket and object tiers.

The memory tier links to a folder in /dev/shm, and the disk tier is a plain folder or links to one
in the spill directory.

Systems clean their temporary folders. systemd-tmpfiles skips a folder that is locked, so each of
these is. Other cleaners, such as logind's of /dev/shm, cannot be kept out, so `restore` makes again
whatever they remove.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import structlog

from roost.protocol.blob_files import DISK, MEMORY, SPILL_VARIABLE, remove_folder
from roost.protocol.wire import SOCKET_NAME, is_private, raylet_folder
from roost.sdk.client.transport import SocketTransport
from roost.system.errors import ClusterError

SHARED_MEMORY = Path("/dev/shm")
# The prefix names this machine, as machines may share a spill folder without sharing its locks.
_TIER_PREFIX = f"roost-objects-{zlib.crc32(socket.gethostname().encode()):08x}-"

log = structlog.get_logger()


class _Layout:
    """Makes a private folder's tiers, remembers where they are, and keeps them locked."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # By tier: the folder that it links to, or None if it is a plain folder.
        self._targets: dict[str, Path | None] = {}
        # The locked descriptors by tier, with "" for the private folder itself.
        self._locks: dict[str, int] = {}
        self._lock("", folder)

    def add_tier(self, tier: str, parent: Path | None) -> None:
        """Make a tier as a link to a new folder in `parent`, or with None as a plain folder."""
        if parent is None:
            (self._folder / tier).mkdir()
            self._targets[tier] = None
            return
        # The folder gets the name that `_remove_abandoned` looks for only once it is locked.
        # Otherwise a raylet that starts at the same moment could remove it.
        new = Path(tempfile.mkdtemp(prefix=f".{_TIER_PREFIX}", dir=parent.absolute()))
        self._lock(tier, new)
        target = new.with_name(new.name.removeprefix("."))
        self._link(tier, target)
        new.rename(target)

    def restore(self) -> None:
        """Make again the folder and each tier that is missing."""
        if not is_private(self._folder):
            self._folder.mkdir(mode=0o700, parents=True)
            self._lock("", self._folder)
        for tier, target in list(self._targets.items()):
            if os.path.isdir(os.path.join(self._folder, tier)):
                continue
            # If one tier cannot be made, the other still must be.
            with contextlib.suppress(OSError):
                if target and is_private(target):
                    self._link(tier, target)
                    continue
                if target and tier == DISK:
                    target.parent.mkdir(parents=True, exist_ok=True)
                self.add_tier(tier, target.parent if target else None)
                log.warning("made a removed folder again; any objects in it are lost", tier=tier)

    def remove(self) -> None:
        remove_folder(self._folder)
        for target in filter(None, self._targets.values()):
            shutil.rmtree(target, ignore_errors=True)
        while self._locks:
            _, descriptor = self._locks.popitem()
            os.close(descriptor)

    def _link(self, tier: str, target: Path) -> None:
        (self._folder / tier).unlink(missing_ok=True)
        (self._folder / tier).symlink_to(target)
        self._targets[tier] = target

    def _lock(self, name: str, folder: Path) -> None:
        """Lock a folder if its file system can, and drop any earlier lock of that name."""
        descriptor = os.open(folder, os.O_RDONLY)
        if name in self._locks:
            os.close(self._locks[name])
        self._locks[name] = descriptor
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)


_layouts: dict[Path, _Layout] = {}


@contextlib.contextmanager
def private_folder(
    address: str, spill_dir: Path | None = None
) -> Iterator[tuple[Path, socket.socket | None]]:
    """Make the folder, yield it with its listening socket, and remove it afterwards.

    If the folder's usual name is taken there is no socket, and drivers connect by gRPC. After `kill
    -9` it is the fork server that removes the folder.
    """
    folder = raylet_folder(address)
    with contextlib.ExitStack() as stack:
        try:
            listener = None
            if _claim(folder, address):
                listener = stack.enter_context(_listen(folder / SOCKET_NAME))
            else:
                folder = Path(tempfile.mkdtemp(prefix="roost-"))
            layout = _layouts[folder] = _Layout(folder)
            stack.callback(lambda: _layouts.pop(folder).remove())
            if spill_dir is None:
                layout.add_tier(DISK, None)
        except OSError as error:
            raise ClusterError(f"cannot use {folder}: {error.strerror}. Set TMPDIR.") from None
        # With no shared memory, every blob goes to disk.
        with contextlib.suppress(OSError):
            _remove_abandoned(SHARED_MEMORY)
            layout.add_tier(MEMORY, SHARED_MEMORY)
        if spill_dir is not None:
            try:
                spill_dir.mkdir(parents=True, exist_ok=True)
                _remove_abandoned(spill_dir)
                layout.add_tier(DISK, spill_dir)
            except OSError as error:
                raise ClusterError(
                    f"cannot spill objects to {spill_dir}: {error.strerror}. "
                    f"Change --spill-dir or {SPILL_VARIABLE}."
                ) from None
        yield folder, listener


def restore(folder: Path) -> None:
    """Make again what was removed from a folder of `private_folder`, except for its socket.

    If that fails, the next use of the folder fails too, and names the cause.
    """
    if layout := _layouts.get(folder):
        with contextlib.suppress(OSError):
            layout.restore()


def listen_again(listener: socket.socket) -> None:
    """Give a listener a new file, in place of one that has been removed. Raises OSError."""
    path = Path(listener.getsockname())
    if not is_private(path.parent):
        raise PermissionError(errno.EACCES, f"{path.parent} is no longer this user's alone")
    with _listen(path) as new:
        os.dup2(new.fileno(), listener.fileno(), inheritable=False)


def _listen(path: Path) -> socket.socket:
    with contextlib.ExitStack() as on_error:
        listener = on_error.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(path))
        listener.listen()
        listener.setblocking(False)
        on_error.pop_all()
    return listener


def _claim(folder: Path, address: str) -> bool:
    """Create the folder under its usual name. False if a live raylet or another user has that."""
    # A raylet in another network namespace may have the same address.
    if other := SocketTransport.find(address):
        other.close()
        return False
    if is_private(folder):
        remove_folder(folder)
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        return False
    return True


def _remove_abandoned(parent: Path) -> None:
    """Remove the tiers that are left when a raylet and its fork server are killed together."""
    for tier in filter(is_private, parent.glob(f"{_TIER_PREFIX}*")):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(tier, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(tier, ignore_errors=True)
