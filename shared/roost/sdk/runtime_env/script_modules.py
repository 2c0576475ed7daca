"""Uploads the script modules, which are the modules beside a driver's script.

The driver does so when its raylet says that another machine needs them, or when it creates a
detached actor. What cannot be sent draws a warning, and no error.
"""

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from importlib.machinery import all_suffixes
from typing import TYPE_CHECKING

from roost.exceptions import RayError
from roost.protocol.environments import Archive
from roost.protocol.preparing import RequestScriptModules, ScriptModules
from roost.sdk.client import runtime
from roost.sdk.client.session import Session

if TYPE_CHECKING:
    from roost.sdk.runtime_env.archives import Member

MAX_BYTES = 32 * 2**20
MAX_FILES = 5000


def answer(request: RequestScriptModules) -> None:
    """Upload the script modules on a new thread, and send them to the raylet that asked.

    This runs on the session's reader thread, which must not wait for a disk or a write.
    """

    def send(session: Session) -> None:
        archive = None
        with contextlib.suppress(RayError):
            try:
                archive = upload(session)
            finally:
                session.send(ScriptModules(request.job_id, request.host, archive))

    if session := runtime.process.session:
        threading.Thread(target=send, args=[session], name="roost-uploader", daemon=True).start()


def upload(session: Session) -> Archive | None:
    """Upload the script modules and return their archive, or None if there are none.

    The script's folder may be a user's whole home directory, so only what can be imported is sent.
    """
    from roost.sdk.runtime_env import archives, uploads

    if not (folder := session.job.options.script_folder):
        return None
    members: list[archives.Member] = []

    def add(more: list[archives.Member]) -> None:
        left_bytes = MAX_BYTES - sum(each.size_bytes for each in members)
        members.extend(archives.within_limits(more, "it", left_bytes, MAX_FILES - len(members)))

    # All the code comes before any package's data.
    data: list[list[archives.Member]] = []
    for path in _modules_in(folder):
        try:
            found = _files_of(path)
            add([each for each in found if _is_code(each.name)])
            data.append([each for each in found if not _is_code(each.name)])
        except archives.TooLarge:
            _warn(path, f"the limit is {MAX_FILES:,} files and {MAX_BYTES // 2**20} MiB in all")
        except (OSError, ValueError) as error:
            _warn(path, str(error))
    for files in data:
        try:
            add(files)
        except archives.TooLarge:
            _warn(f"the data in {files[0].name.partition('/')[0]}", "it is too large")
    try:
        return uploads.upload(session, "the script's modules", members) if members else None
    except (OSError, ValueError, RayError) as error:
        _warn(folder, str(error))
        return None


def script_folder(sys_path: tuple[str, ...], cwd: str) -> str | None:
    """Return the entry of `sys_path` that has the driver's own modules, if one does.

    With `python -m`, `-c` or a notebook, it is the folder that the driver started in.
    """
    main = sys.modules.get("__main__")
    script = None if getattr(main, "__spec__", None) else getattr(main, "__file__", None)
    beside = os.path.dirname(os.path.realpath(script)) if script else cwd
    return next((folder for folder in (beside, cwd) if folder in sys_path), None)


def _modules_in(folder: str) -> Iterator[str]:
    """Yield the paths of the importable modules and packages in a folder.

    Those that the driver has imported come first, so that they are the last to be left out.
    """
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return
    for name in sorted(names, key=lambda name: name.partition(".")[0] not in sys.modules):
        path, module = os.path.join(folder, name), name.partition(".")[0]
        if not module.isidentifier() or module == "roost":
            continue
        if os.path.isfile(path):
            wanted = name.removeprefix(module) in all_suffixes()
        else:
            # Any folder could be a namespace package, so one counts only once it is imported.
            imported = getattr(sys.modules.get(name), "__path__", ())
            wanted = os.path.isfile(os.path.join(path, "__init__.py")) or path in imported
        if wanted:
            yield path


def _files_of(path: str) -> "list[Member]":
    from roost.sdk.runtime_env import archives

    name = os.path.basename(path)
    if not os.path.isdir(path):
        return [archives.member(name, path)]
    found = archives.walk(path, [".*", "__pycache__", "venv"], f"{name}/")
    return list(archives.within_limits(found, path, sys.maxsize, 4 * MAX_FILES))


def _is_code(name: str) -> bool:
    return name.endswith(("/", *all_suffixes()))


def _warn(path: str, cause: str) -> None:
    warnings.warn(
        f"{path} was not sent to other machines: {cause}. If workers import it, name it in "
        "py_modules or give a working_dir",
        stacklevel=1,
    )
