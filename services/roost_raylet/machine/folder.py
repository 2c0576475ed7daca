"""A raylet's private folder, which holds its unix socket and the two tiers of its store."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from roost.bus.errors import ClusterError
from roost.sdk.blob_files import DISK, MEMORY, SPILL_VARIABLE, remove_folder
from roost.sdk.transport import SocketTransport
from roost.sdk.wire import SOCKET_NAME, is_private, raylet_folder

SHARED_MEMORY = Path("/dev/shm")
# Machines may share a spill folder without sharing its locks.
_TIER_PREFIX = f"roost-objects-{zlib.crc32(socket.gethostname().encode()):08x}-"


@contextlib.contextmanager
def private_folder(
    address: str, spill_dir: Path | None = None
) -> Iterator[tuple[Path, socket.socket | None]]:
    """The folder, and its listening socket unless the folder's usual name is taken.

    Drivers then come by gRPC. After `kill -9` it is the fork server that removes the folder.
    """
    folder = raylet_folder(address)
    with contextlib.ExitStack() as stack:
        try:
            listener = None
            if _claim(folder, address):
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(str(folder / SOCKET_NAME))
                listener.listen()
                listener.setblocking(False)
            else:
                folder = Path(tempfile.mkdtemp(prefix="roost-"))
            stack.callback(remove_folder, folder)
            if spill_dir is None:
                (folder / DISK).mkdir()
        except OSError as error:
            raise ClusterError(f"cannot use {folder}: {error.strerror}. Set TMPDIR.") from None
        # With no shared memory, every blob goes to disk.
        with contextlib.suppress(OSError):
            stack.callback(os.close, _link_tier(folder / MEMORY, SHARED_MEMORY))
        if spill_dir is not None:
            try:
                spill_dir.mkdir(parents=True, exist_ok=True)
                stack.callback(os.close, _link_tier(folder / DISK, spill_dir))
            except OSError as error:
                raise ClusterError(
                    f"cannot spill objects to {spill_dir}: {error.strerror}. "
                    f"Change --spill-dir or {SPILL_VARIABLE}."
                ) from None
        yield folder, listener


def _claim(folder: Path, address: str) -> bool:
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


def _link_tier(link: Path, parent: Path) -> int:
    """Make a folder in `parent`, and return the descriptor whose lock shows that it is in use."""
    _sweep(parent)
    # It gets the name that a sweep looks for only once it is locked.
    new = Path(tempfile.mkdtemp(prefix=f".{_TIER_PREFIX}", dir=parent.absolute()))
    descriptor = os.open(new, os.O_RDONLY)
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    tier = new.with_name(new.name.removeprefix("."))
    link.symlink_to(tier)
    new.rename(tier)
    return descriptor


def _sweep(parent: Path) -> None:
    """Remove what is left when a raylet and its fork server are killed together."""
    for tier in filter(is_private, parent.glob(f"{_TIER_PREFIX}*")):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(tier, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(tier, ignore_errors=True)
