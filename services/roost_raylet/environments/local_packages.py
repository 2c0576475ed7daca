"""Fingerprints the files on this node that requirements name, such as `-e ./my_package`.

The fingerprint goes into the key of a cached build, so a changed package is installed again.
`preparation` runs this in a thread. It reads only the files' metadata.
"""

import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

from roost.sdk.runtime_env.archives import MAX_FILES, member

_OPTION = re.compile(r"-[\w-]+")
_PACKAGE_NAME = re.compile(r"\w[\w-]*(\[[^\]]*\])?\s*(;|$)")
# What may stand around a path: an option or a package's name, and extras, a marker or a hash.
_BEFORE_PATH = re.compile(r"--[\w-]+[\s=]*|-\w\s*|[\w.-]+\s*(\[[^\]]*\])?\s*@\s*")
_AFTER_PATH = re.compile(r"\[|;|\s--")
# These folders are no part of a package, and a build may write to them.
_IGNORED_FOLDER = re.compile(r"\..*|build|venv|__pycache__|.*\.egg-info")


def fingerprint(words: Iterable[str], cwd: str, immutable_folder: Path) -> str:
    """Return a digest of the paths in requirements and options, and of their files' metadata.

    Files under `immutable_folder` are not looked at.
    """
    digest = hashlib.sha256()
    for previous, word in itertools.pairwise(["", *words]):
        # A bare name means a package even beside a folder of that name, except after an option.
        if _PACKAGE_NAME.match(word) and not _OPTION.fullmatch(previous):
            continue
        path = _path_in(word, cwd)
        if path is None:
            continue
        digest.update(os.fsencode(path))
        if not Path(path).is_relative_to(immutable_folder):
            for file in itertools.islice(_files_in(path), MAX_FILES):
                with contextlib.suppress(OSError):
                    digest.update(ascii(member("", file)).encode())
    return digest.hexdigest()


def _path_in(word: str, cwd: str) -> str | None:
    """Return the existing path that a requirement or option names, if it names one."""
    word = word.strip()
    if before := _BEFORE_PATH.match(word):
        word = word[before.end() :]
    shortest = _AFTER_PATH.split(word, maxsplit=1)[0].strip()
    for text in filter(None, (word, shortest.strip("\"'"))):
        if text.startswith("file:"):
            text = unquote(text.removeprefix("file:").removeprefix("//").partition("#")[0])
        path = os.path.join(cwd, text)
        if os.path.isabs(path) and os.path.exists(path):
            return os.path.abspath(re.sub("^/+", "/", path))
    return None


def _files_in(path: str) -> Iterator[str]:
    """Yield a file, or the files of a package's folder in a fixed order."""
    if os.path.isfile(path):
        yield path
    for parent, folders, files in os.walk(path):
        folders[:] = sorted(itertools.filterfalse(_IGNORED_FOLDER.fullmatch, folders))
        yield from (os.path.join(parent, name) for name in sorted(files))
