"""Uploads local folders and files as objects, which stay until this process's session ends.

Equal content is uploaded once for each session. `roost submit` has the same files chosen and
checked here, and stores them in its own way.
"""

import contextlib
import hashlib
import os
import pickle
import threading
import weakref
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from roost.exceptions import DriverConnectionError
from roost.protocol.environments import Archive
from roost.sdk.client import values
from roost.sdk.client.refs import put_pickled
from roost.sdk.client.session import Session
from roost.sdk.runtime_env import archives
from roost.sdk.runtime_env.archives import Member

_ALWAYS_EXCLUDED = (".git", ".venv", "venv", "__pycache__")

# Each session's uploads, under two keys: the digest of the content, and that of the files' names
# and dates, which is found faster.
_uploaded: weakref.WeakKeyDictionary[Session, dict[str, Archive]] = weakref.WeakKeyDictionary()
_uploading = threading.RLock()
# Another thread may have the lock at a fork.
os.register_at_fork(after_in_child=_uploading._at_fork_reinit)  # type: ignore[attr-defined]


T = TypeVar("T", covariant=True)
Pack = Callable[[Sequence[Member]], bytes | memoryview]


class Store(Protocol[T]):
    """Packs files and stores them under a name, as `upload` does."""

    def __call__(self, name: str, members: Sequence[Member], pack: Pack = ...) -> T: ...


def working_dir(store: Store[T], path: str, excludes: Sequence[str]) -> T:
    """Upload a folder or a zip file as a working_dir. Raises ValueError."""
    what = f"the working_dir {path}"
    with _as_value_errors(what):
        if os.path.isdir(path):
            found = archives.walk(path, [*_ALWAYS_EXCLUDED, *excludes])
            return store(os.path.basename(path), archives.within_limits(found, what))
        listed = archives.within_limits([archives.member(os.path.basename(path), path)], what)
        with zipfile.ZipFile(path) as given:
            archives.check(given, what)
        return store(listed[0].name, listed, lambda _: Path(path).read_bytes())


def py_module(store: Store[T], path: str, excludes: Sequence[str]) -> T:
    """Upload one entry of py_modules: a folder, or a .py, .whl or .zip file. Raises ValueError."""
    name, what = os.path.basename(path), f"{path} in py_modules"
    with _as_value_errors(what):
        if os.path.isdir(path):
            found = archives.walk(path, [*_ALWAYS_EXCLUDED, *excludes], f"{name}/")
            return store(name, archives.within_limits(found, what))
        listed = archives.within_limits([archives.member(name, path)], what)
        if path.endswith(".py"):
            return store(name, listed)
        with zipfile.ZipFile(path) as given:
            archives.check(given, what)
        if path.endswith(".whl"):
            return store(name, listed)
        return store(name, listed, lambda _: Path(path).read_bytes())


def upload(
    session: Session,
    name: str,
    members: Sequence[Member],
    pack: Pack = archives.pack,
) -> Archive:
    """Pack the members and store them as an object, unless this session has done so already."""
    version = hashlib.sha256(repr((name, members, pack is archives.pack)).encode()).hexdigest()
    with _uploading:
        known = _uploaded.setdefault(session, {})
        if version not in known:
            content = pack(members)
            digest = hashlib.sha256(content).hexdigest()
            if digest not in known:
                known[digest] = _put(session, content, digest, name)
            known[version] = known[digest]
        return known[version]


def as_object(session: Session, archive: Archive) -> Archive:
    """Store a submitted job's zip file as an object. Its digest stays, so its node unpacks no copy.

    From then on it is like any other upload, which a detached actor can keep when the job is gone.
    """
    with _as_value_errors(archive.name):
        content = Path(archive.file).read_bytes()
    return _put(session, content, archive.digest, archive.name)


def _put(session: Session, content: bytes | memoryview, digest: str, name: str) -> Archive:
    ref = put_pickled(session, values.dump(pickle.PickleBuffer(content), name))
    session.keep(ref)
    return Archive(ref._id, digest, name)


@contextlib.contextmanager
def _as_value_errors(what: str) -> Iterator[None]:
    """Turn each failure to read or pack files into a ValueError that names `what`."""
    try:
        yield
    except archives.TooLarge as error:
        raise ValueError(f"{error}: leave files out with 'excludes' or .gitignore") from None
    except DriverConnectionError:
        raise
    except OSError as error:
        raise ValueError(f"cannot upload {what}: {error.filename}: {error.strerror}") from None
    except UnicodeEncodeError as error:
        raise ValueError(f"cannot upload {what}: the name {error.object!r} is not UTF-8") from None
    except zipfile.BadZipFile as error:
        raise ValueError(f"cannot upload {what}: {error}") from None
