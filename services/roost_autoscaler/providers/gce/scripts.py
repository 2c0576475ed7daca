"""Builds the metadata by which a Compute Engine machine starts as a node, and leaves."""

import shlex
from importlib import resources

from roost_autoscaler.providers.cloud.boot_script import CloudHooks
from roost_autoscaler.providers.interface import ProviderError

# The guest attribute in which hooks.sh leaves why the boot script stopped.
STOPPED_ATTRIBUTE = "roost/stopped"
MAX_BYTES = 256 * 1024

_HOOKS = resources.files(__package__).joinpath("hooks.sh").read_text()
_SHUTDOWN = resources.files(__package__).joinpath("shutdown.sh").read_text()
# A preempted machine has 30 s, and the boot script looks for the notice every 2 s.
_SPOT_GRACE_S = 25


def hooks(own_metadata: dict[str, str], endpoint: str, notice_s: int) -> CloudHooks:
    """Return Compute Engine's part of the boot script, which runs the user's own script first.

    `notice_s` is how long before the shutdown a preemption is announced.
    """
    own = shlex.quote(own_metadata.get("startup-script", ""))
    variables = f"own_startup_script={own}\ncompute_endpoint={shlex.quote(endpoint)}\n"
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
    }
