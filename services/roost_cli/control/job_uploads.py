"""Uploads the local files of a job's runtime environment, before the job is submitted.

It starts no driver, so this machine's Python need not be the cluster's.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roost.core.model.errors import InvalidInput
from roost_cli.control.client import ControlClient
from roost_cli.output.display import spinner

if TYPE_CHECKING:
    from roost.sdk.runtime_env.archives import Member
    from roost.sdk.runtime_env.uploads import Pack

_MAX_NAME_CHARS = 100


def uploaded_as_json(client: ControlClient, runtime_env: Mapping[str, Any]) -> str:
    """Return a checked runtime_env as JSON, with the URI of an upload for each local path."""
    sent, excludes = dict(runtime_env), runtime_env.get("excludes", ())
    if "working_dir" in sent:
        sent["working_dir"] = _uri(client, "working_dir", sent["working_dir"], excludes)
    if "py_modules" in sent:
        sent["py_modules"] = [_uri(client, "py_modules", p, excludes) for p in sent["py_modules"]]
    return json.dumps(sent) if sent else ""


def _uri(client: ControlClient, key: str, path: str, excludes: Sequence[str]) -> str:
    """Upload a local path and return its URI. A URL stays as it is."""
    from roost.config.runtime_env import URL_SCHEME
    from roost.sdk.runtime_env import uploads
    from roost.store.jobs.uploads import MAX_UPLOAD_BYTES, TOO_LARGE

    if URL_SCHEME.match(path):
        return path
    choose = uploads.working_dir if key == "working_dir" else uploads.py_module
    with spinner(f"Uploading {path}"):
        try:
            name, content = choose(_packed, path, excludes)
        except ValueError as error:
            raise InvalidInput(str(error)) from None
        if len(content) > MAX_UPLOAD_BYTES:
            raise InvalidInput(
                f"{path} has {len(content) / 2**20:,.1f} MiB when packed, and {TOO_LARGE}: leave "
                "files out with 'excludes' or .gitignore"
            )
        return client.upload(f"{hashlib.sha256(content).hexdigest()[:32]}/{name}", content)


def _packed(
    name: str, members: "Sequence[Member]", pack: "Pack | None" = None
) -> tuple[str, bytes | memoryview]:
    """Return the name and the content of an upload. Redis keeps it, so it is compressed."""
    import zipfile

    from roost.config.job_environment import WHEEL_SUFFIX
    from roost.sdk.runtime_env import archives

    if name.endswith(WHEEL_SUFFIX) and [each.name for each in members] == [name]:
        return name, Path(members[0].path).read_bytes()
    stem = re.sub(r"[^\w.-]", "_", name.removesuffix(".zip"), flags=re.ASCII)[:_MAX_NAME_CHARS]
    content = pack(members) if pack else archives.pack(members, zipfile.ZIP_DEFLATED)
    return f"{stem or 'files'}.zip", content
