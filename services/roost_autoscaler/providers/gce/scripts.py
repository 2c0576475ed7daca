"""Builds the metadata by which a Compute Engine machine starts as a node, and leaves."""

import re
import shlex
from importlib import resources
from urllib.parse import quote

from roost_autoscaler.providers.cloud.boot_script import CloudHooks
from roost_autoscaler.providers.interface import ProviderError

# The guest attribute in which hooks.sh leaves why the boot script stopped.
STOPPED_ATTRIBUTE = "roost/stopped"
MAX_BYTES = 256 * 1024

_HOOKS = resources.files(__package__).joinpath("hooks.sh").read_text()
_SHUTDOWN = resources.files(__package__).joinpath("shutdown.sh").read_text()
# A preempted machine has 30 s, and the boot script looks for the notice every 2 s.
_SPOT_GRACE_S = 25
# The guest agent would run this key's script only after the boot script, which never returns.
_URL_KEY = "startup-script-url"
_STORAGE = "https://storage.googleapis.com/"
# The other hosts by which the guest agent knows an object in a bucket.
_STORAGE_URL = re.compile(
    r"https?://(?:storage\.cloud\.google|(?:([^/]+)\.|commondata)?storage\.googleapis)\.com/([^?]+)"
)


def hooks(own_metadata: dict[str, str], endpoint: str, notice_s: int) -> CloudHooks:
    """Return Compute Engine's part of the boot script, which runs the user's own scripts first.

    `notice_s` is how long before the shutdown a preemption is announced.
    """
    words = {
        "own_startup_script": own_metadata.get("startup-script", ""),
        "own_startup_url": _download_url(own_metadata.get(_URL_KEY, "").strip()),
        "compute_endpoint": endpoint,
    }
    variables = "".join(f"{name}={shlex.quote(word)}\n" for name, word in words.items())
    return CloudHooks(variables + _HOOKS, _SPOT_GRACE_S + notice_s)


def script_metadata(own_metadata: dict[str, str], boot_script: str) -> dict[str, str]:
    """Return the metadata that Roost sets, in which its scripts wrap the user's own."""
    if (size := len(boot_script.encode())) > MAX_BYTES:
        raise ProviderError(
            f"the startup script is {size:,} bytes, and Compute Engine allows {MAX_BYTES:,}. Move "
            "some of the set-up commands or startup-script into the image"
        )
    own = shlex.quote(own_metadata.get("shutdown-script", ""))
    return {
        "startup-script": boot_script,
        "shutdown-script": f"#!/bin/bash\nown_shutdown_script={own}\n{_SHUTDOWN}",
        "enable-guest-attributes": "TRUE",
    } | ({_URL_KEY: ""} if _URL_KEY in own_metadata else {})


def _download_url(url: str) -> str:
    """Return a script's URL for curl. That of an object in a bucket starts with `_STORAGE`."""
    if url.startswith("gs://"):
        return _STORAGE + quote(url.removeprefix("gs://"))
    found = _STORAGE_URL.fullmatch(url)
    return _STORAGE + "/".join(filter(None, found.groups())) if found else url
