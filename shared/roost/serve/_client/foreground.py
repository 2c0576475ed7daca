"""The driver of `roost serve run`, which deploys applications and shows their output.

The command replaces itself with this module, in the application's folder. Its one argument is the
descriptor of a file with the request, which is that of `manifest` with a few more keys.
"""

import contextlib
import json
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Collection
from typing import Any

import roost
from roost import serve
from roost.config.serve_config import ApplicationConfig
from roost.core.model.escapes import escaped
from roost.core.model.phrases import listed
from roost.exceptions import RayActorError, RayError
from roost.ray_compat import as_ray
from roost.sdk.client.printing import say
from roost.serve._client import manifest, proxy_lifecycle, releases
from roost.serve._common import discovery
from roost.serve._common.actor_names import checked_name
from roost.serve._common.route_prefixes import checked_route_prefix
from roost.serve._common.tracebacks import hide_own_frames
from roost.serve._deploying.build import import_application
from roost.serve._deploying.deployment import Application
from roost.serve.exceptions import RayServeException

_POLL_S = 1.0


def run(request: dict[str, Any]) -> None:
    """Deploy the request, and wait until it runs. If it is blocking, then serve until Ctrl-C."""
    applications = [ApplicationConfig(*fields) for fields in request["applications"]]
    names = list(dict.fromkeys(each.name for each in applications))
    # As in Ray, an import path is imported here, so it replaces only the application of its name.
    imported = _imported(applications[0]) if request["is_import_path"] else None
    _connect(request["address"], applications[0].runtime_env if imported else {})
    # A failed update leaves an application as it was. Ctrl-C ends it, whoever first deployed it.
    to_delete = set(names) - serve.status().applications.keys()
    try:
        if imported:
            serve.run(imported, name=names[0], route_prefix=applications[0].route_prefix)
        else:
            _run_config(request)
        proxy = proxy_lifecycle.proxy_info()
        place = f" at {proxy.url}" if proxy and proxy.url else ""
        ending = " Press Ctrl-C to stop." if request["blocking"] else ""
        print(escaped(f"Serving {listed(names) or 'nothing'}{place}.{ending}"), flush=True)
        if request["blocking"]:
            _wait_until_deleted(names)
            to_delete = set()
    except KeyboardInterrupt:
        if not request["blocking"]:
            raise
        to_delete = set(names)
    finally:
        if request["blocking"] and to_delete:
            _delete(to_delete)


def _imported(config: ApplicationConfig) -> Application:
    """Import an application. The error for a failure has the traceback of the user's code."""
    checked_name("an application", config.name)
    checked_route_prefix(config.route_prefix)
    try:
        return import_application(config.import_path, config.args)
    except Exception as error:
        # This module runs as `__main__`, so its frame would be taken for the user's.
        BaseException.with_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
        hide_own_frames(error)
        cause = "".join(traceback.format_exception(error)).rstrip()
        raise RayServeException(f"{config.import_path} could not be built: {cause}") from None


def _connect(address: str | None, runtime_env: dict[str, Any]) -> None:
    if not roost.is_initialized():
        roost.init(address, namespace=discovery.NAMESPACE, runtime_env=runtime_env or None)
    elif runtime_env:
        warnings.warn(
            "the application's module has connected by itself, so the command's runtime "
            "environment is not used: remove its call of init()",
            stacklevel=1,
        )


def _run_config(request: dict[str, Any]) -> None:
    """Deploy a config file's applications, and wait for them. Raise if any has failed."""
    outcome = manifest.deploy(request)
    if outcome["deleted"]:
        say(f"deleting {listed(outcome['deleted'])}, which the file does not list")
    if outcome["problems"]:
        raise RayServeException("\n".join(outcome["problems"]))
    for name, serial in outcome["serials"].items():
        releases.wait_until_running(name, serial)
    proxy_lifecycle.wait_for_routes()


def _wait_until_deleted(names: Collection[str]) -> None:
    """Return once another driver has deleted all the applications. Raise if the cluster is gone."""
    while True:
        # The controller can die under this call, as at a shutdown.
        with contextlib.suppress(RayActorError):
            if serve.status().applications.keys().isdisjoint(names):
                return say("its applications have been deleted, so this command ends")
        time.sleep(_POLL_S)


def _delete(names: Collection[str]) -> None:
    """Delete the applications, and stop Serve unless it has others."""
    # A cluster that is gone has nothing to delete, and the error that says so is on its way.
    with contextlib.suppress(RayError):
        running = serve.status().applications.keys()
        if running <= set(names):
            serve.shutdown()
        else:
            for name in names:
                serve.delete(name)


def main() -> None:
    with open(int(sys.argv.pop()), encoding="utf-8") as file:
        request = json.load(file)
    as_ray.install()
    sys.path.insert(0, os.getcwd())
    sys.argv[0] = "roost serve run"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run(request)
    except (ConnectionError, RayError, *manifest.BAD_INPUT) as error:
        sys.exit("error: " + escaped(str(error), keep="\n\t"))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
