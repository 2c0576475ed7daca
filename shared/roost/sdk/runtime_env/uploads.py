"""Uploads local folders and files as objects, which stay until this process's session ends.

Equal content is uploaded once for each session.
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


def working_dir(session: Session, path: str, excludes: Sequence[str]) -> Archive:
    """Upload a folder or a zip file as a working_dir. Raises ValueError."""
    what = f"the working_dir {path}"
    with _as_value_errors(what):
        if os.path.isdir(path):
            found = archives.walk(path, [*_ALWAYS_EXCLUDED, *excludes])
            return upload(session, os.path.basename(path), archives.within_limits(found, what))
        listed = archives.within_limits([archives.member(os.path.basename(path), path)], what)
        with zipfile.ZipFile(path) as given:
            archives.check(given, what)
        return upload(session, listed[0].name, listed, lambda _: Path(path).read_bytes())


def py_module(session: Session, path: str, excludes: Sequence[str]) -> Archive:
    """Upload one entry of py_modules: a folder, or a .py, .whl or .zip file. Raises ValueError."""
    name, what = os.path.basename(path), f"{path} in py_modules"
    with _as_value_errors(what):
        if os.path.isdir(path):
            found = archives.walk(path, [*_ALWAYS_EXCLUDED, *excludes], f"{name}/")
            return upload(session, name, archives.within_limits(found, what))
        listed = archives.within_limits([archives.member(name, path)], what)
        if path.endswith(".py"):
            return upload(session, name, listed)
        with zipfile.ZipFile(path) as given:
            archives.check(given, what)
        if path.endswith(".whl"):
            return upload(session, name, listed)
        return upload(session, name, listed, lambda _: Path(path).read_bytes())


def upload(
    session: Session,
    name: str,
    members: Sequence[Member],
    pack: Callable[[Sequence[Member]], bytes | memoryview] = archives.pack,
) -> Archive:
    """Pack the members and store them as an object, unless this session has done so already."""
    version = hashlib.sha256(repr((name, members, pack is archives.pack)).encode()).hexdigest()
    with _uploading:
        known = _uploaded.setdefault(session, {})
        if version not in known:
            content = pack(members)
            digest = hashlib.sha256(content).hexdigest()
            if digest not in known:
                ref = put_pickled(session, values.dump(pickle.PickleBuffer(content), name))
                session.keep(ref)
                known[digest] = Archive(ref._id, digest, name)
            known[version] = known[digest]
        return known[version]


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
