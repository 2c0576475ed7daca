"""Turns lists of calls into bounded stacks, for a process that lists its own and for its raylet."""

import os
from collections.abc import Iterable, Sequence

from roost.protocol.stacks import CallStack

_MAX_STACKS = 100
_OUTER_FRAMES = 30
_INNER_FRAMES = 70
_MAX_NAME_CHARACTERS = 300
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_RAYLET_FOLDER = f"{os.sep}roost_raylet{os.sep}"
_THREAD_POOL_FILE = os.path.join("concurrent", "futures", "thread.py")
_STANDARD_FOLDERS = (os.path.dirname(os.__file__) + os.sep, "<frozen ")

# A function's name, its file and the line that runs.
CallSite = tuple[str, str, int]


def merged(stacks: Iterable[tuple[str, Sequence[CallSite], bool]]) -> list[CallStack]:
    """Return stacks, each given as a name, its calls and whether it has the GIL, within bounds.

    Equal ones are counted together. If there are too many, those of Roost's own are left out first.
    """
    found: dict[object, CallStack] = {}
    for name, calls, holds_gil in stacks:
        if known := found.get(key := (*calls, holds_gil)):
            known.count += 1
            continue
        frames = [
            (_shortened(function), _shortened(file), max(line, 0), is_own)
            for (function, file, line), is_own in zip(calls, _are_own(calls), strict=True)
        ]
        omitted = len(frames[_OUTER_FRAMES:-_INNER_FRAMES])
        del frames[_OUTER_FRAMES:-_INNER_FRAMES]
        found[key] = CallStack(_shortened(name), frames, omitted, holds_gil)
    kept = list(found.values())
    if len(kept) > _MAX_STACKS:
        kept.sort(key=lambda stack: all(frame[-1] for frame in stack.frames))
    return kept[:_MAX_STACKS]


def _are_own(calls: Sequence[CallSite]) -> list[bool]:
    """Say of each call whether it is Roost's, or the standard library's on behalf of Roost.

    The latter are those before the program's first call, if one of Roost's is among them. A
    pool's thread that has no work counts too, as it would only hide those that have some.
    """
    if calls and calls[-1][0] == "_worker" and calls[-1][1].endswith(_THREAD_POOL_FILE):
        return [True] * len(calls)
    own = [file.startswith(_OWN_FOLDER) or _RAYLET_FOLDER in file for _, file, _ in calls]
    before_program = 0
    for is_own, (_, file, _) in zip(own, calls, strict=True):
        is_standard = file.startswith(_STANDARD_FOLDERS) and "site-packages" not in file
        if not (is_own or is_standard):
            break
        before_program += 1
    if any(own[:before_program]):
        own[:before_program] = [True] * before_program
    return own


def _shortened(text: str) -> str:
    return text[-_MAX_NAME_CHARACTERS:].encode(errors="backslashreplace").decode()
