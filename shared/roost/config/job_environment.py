"""Checks the `runtime_env` of a submitted job, whose files are uploads or URLs.

The GCS checks it, and so reads no file of its own machine. The commands, the dashboard and the
raylet share the form of an upload's URI.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from roost.config.runtime_env import PACKAGE_TOOLS, UPLOADED_SCHEME, URL_SCHEME, checked_entry
from roost.core.model.errors import InvalidInput

# Ray's clients make such URIs themselves, from the names of their uploads.
UPLOAD_SCHEME = "gcs://"
WHEEL_SUFFIX = ".whl"
# What runs an entrypoint of Ray's, which is a line for a shell.
SHELL = ("/bin/sh", "-c")
# What comes before the slash only tells uploads apart. The rest is the file's name on a node.
_UPLOAD_NAME = re.compile(r"([\w-]{1,64}/)?[\w.+!-]{1,200}\.(zip|whl)", re.ASCII)


def check_upload_name(name: str) -> None:
    if not _UPLOAD_NAME.fullmatch(name):
        raise InvalidInput(
            f"{name[:300]!r} cannot name an upload: it must be a .zip or .whl file, with a name of "
            "letters, digits and '_.+!-'"
        )


def paths_in(runtime_env: Mapping[str, Any]) -> list[str]:
    """Return the working_dir and the py_modules of a checked runtime_env."""
    return list(filter(None, [runtime_env.get("working_dir"), *runtime_env.get("py_modules", ())]))


def checked_job_environment(text: str) -> dict[str, Any]:
    """Return a runtime_env that is given as JSON, in its checked form. Raises `InvalidInput`."""
    try:
        given = json.loads(text or "{}")
        # JSON can spell half of a surrogate pair, which no node could pass on.
        json.dumps(given, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the runtime_env is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise InvalidInput("the runtime_env must be a JSON object")
    given = {key: value for key, value in given.items() if value is not None}
    try:
        return {key: _checked_entry(key, value, given) for key, value in given.items()}
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InvalidInput(str(error)) from None


def _checked_entry(key: str, value: Any, others: Mapping[str, Any]) -> Any:
    if key == "working_dir":
        if isinstance(value, str) and value.endswith(WHEEL_SUFFIX):
            raise ValueError("runtime_env['working_dir'] must be a .zip file, and not a wheel")
        return value if _is_upload(key, value) else checked_entry(key, value, others)
    if key == "py_modules" and isinstance(value, list):
        checked_entry(key, [path for path in value if not _is_upload(key, path)], others)
        return value
    if key in PACKAGE_TOOLS:
        packages = value.get("packages") if isinstance(value, dict) else value
        if isinstance(packages, str):
            raise ValueError(
                f"runtime_env[{key!r}] must list the packages. For a file in the working_dir, list "
                "'-r requirements.txt'"
            )
    return checked_entry(key, value, others)


def _is_upload(key: str, path: object) -> bool:
    """True for an upload's URI. Raises ValueError for a path on the client's machine."""
    if not isinstance(path, str):
        return False
    if path.startswith(UPLOAD_SCHEME):
        check_upload_name(path.removeprefix(UPLOAD_SCHEME))
        return True
    if path.startswith(UPLOADED_SCHEME) or not URL_SCHEME.match(path):
        raise ValueError(
            f"runtime_env[{key!r}] names {path[:300]!r}, which the cluster cannot read: upload it "
            f"and give its {UPLOAD_SCHEME} URI, or give an https, s3 or gs URL"
        )
    return False
