"""The files on this node that requirements name, and how to tell that they have changed."""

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
_NAME = re.compile(r"\w[\w-]*(\[[^\]]*\])?\s*(;|$)")
# What may stand around a path: an option or a package's name, and extras, a marker or a hash.
_BEFORE = re.compile(r"--[\w-]+[\s=]*|-\w\s*|[\w.-]+\s*(\[[^\]]*\])?\s*@\s*")
_AFTER = re.compile(r"\[|;|\s--")
# No part of a package, and a build may write there.
_LEFT_OUT = re.compile(r"\..*|build|venv|__pycache__|.*\.egg-info")


def fingerprint(words: Iterable[str], cwd: str, unchanging: Path) -> str:
    """Of the paths in requirements and options, and of the size and dates of each file there."""
    digest = hashlib.sha256()
    # A bare name is a package's even beside a folder of that name, unless it is an option's value.
    pairs = itertools.pairwise(["", *words])
    maybe = [word for last, word in pairs if _OPTION.fullmatch(last) or not _NAME.match(word)]
    for path in filter(None, (_path_in(word, cwd) for word in maybe)):
        digest.update(os.fsencode(path))
        if not Path(path).is_relative_to(unchanging):
            for file in itertools.islice(_files_in(path), MAX_FILES):
                with contextlib.suppress(OSError):
                    digest.update(ascii(member("", file)).encode())
    return digest.hexdigest()


def _path_in(word: str, cwd: str) -> str | None:
    word = word.strip()
    if before := _BEFORE.match(word):
        word = word[before.end() :]
    shortest = _AFTER.split(word, maxsplit=1)[0].strip()
    for text in filter(None, (word, shortest.strip("\"'"))):
        if text.startswith("file:"):
            text = unquote(text.removeprefix("file:").removeprefix("//").partition("#")[0])
        if os.path.isabs(path := os.path.join(cwd, text)) and os.path.exists(path):
            return os.path.abspath(re.sub("^/+", "/", path))
    return None


def _files_in(path: str) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    for parent, folders, files in os.walk(path):
        folders[:] = sorted(itertools.filterfalse(_LEFT_OUT.fullmatch, folders))
        yield from (os.path.join(parent, name) for name in sorted(files))
