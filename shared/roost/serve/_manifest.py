"""Internal. The driver that deploys a RayService's applications, and waits for none of them.

It runs in the manifest's folder, which stands for a script's. Its order comes on stdin, since that
holds environment values, and its outcome goes to stdout. Both are JSON.
"""

import contextlib
import json
import os
import re
import sys
from typing import Any

import roost
from roost import serve
from roost.config.kuberay.applications import ApplicationConfig
from roost.exceptions import RayError
from roost.ray_compat import as_ray
from roost.sdk.runtime_env.environments import check_runtime_env
from roost.serve import _client
from roost.serve._http import launch
from roost.serve._http.options import HTTPOptions, checked_route_prefix
from roost.serve._records import Import
from roost.serve.exceptions import RayServeException

_BAD_INPUT = (ValueError, TypeError, NotImplementedError, RayServeException)


def deploy(order: dict[str, Any]) -> dict[str, Any]:
    applications: dict[str, ApplicationConfig] = {}
    for fields in order["applications"]:
        applications.setdefault(fields[0], ApplicationConfig(*fields))
    _client.start()
    # First, so that their routes are free.
    deleted = [name for name in _client.imported_applications() if name not in applications]
    for name in deleted:
        serve.delete(name, _blocking=False)
    refused = {}
    for name, application in applications.items():
        try:
            wanted = _import_of(application, order["target_capacity"], order["private_paths"])
            _client.deploy_import(name, checked_route_prefix(application.route_prefix), wanted)
        except _BAD_INPUT as error:
            refused[name] = str(error)
            # Its name may be what is wrong.
            with contextlib.suppress(ValueError):
                _client.refuse_import(name, str(error))
    problem = _listen(order["http_options"]) if applications else ""
    running = launch.listening()
    url = running and running.url
    return {"refused": refused, "deleted": deleted, "url": url, "proxy_problem": problem}


def _listen(http_options: dict[str, Any] | None) -> str:
    try:
        if http_options is None and (running := launch.listening()):
            launch.replace_proxy(running.options)
        else:
            launch.replace_proxy(HTTPOptions(**http_options or {}))
    except _BAD_INPUT as error:
        return str(error)
    return ""


def _import_of(application: ApplicationConfig, percent: float, private_paths: list[str]) -> Import:
    if not application.import_path or not isinstance(application.import_path, str):
        raise ValueError("it needs an import_path, such as module:app")
    if not isinstance(application.args, dict):
        raise TypeError("its args must be a mapping")
    for options in application.overrides.values():
        _leave_out(options.get("ray_actor_options", {}).get("runtime_env"), private_paths)
    check_runtime_env("runtime_env", application.runtime_env)
    _leave_out(application.runtime_env, private_paths)
    return Import(
        application.import_path,
        application.args,
        application.runtime_env,
        application.overrides,
        target_capacity=None if percent == 100 else percent,
    )


def _leave_out(runtime_env: Any, paths: list[str]) -> None:
    """The manifest and the cluster's home change by themselves, which must restart nothing."""
    if not isinstance(runtime_env, dict) or not isinstance(runtime_env.get("working_dir"), str):
        return
    folder = os.path.realpath(os.path.expanduser(runtime_env["working_dir"])) + os.sep
    inside = [path.removeprefix(folder) for path in paths if path.startswith(folder)]
    if inside and isinstance(given := runtime_env.get("excludes") or [], list):
        literal = [re.sub(r"[][*?\\ ]", r"\\\g<0>", path) for path in inside]
        runtime_env["excludes"] = [*given, *(f"/{path}" for path in literal)]


def main() -> None:
    order = json.load(sys.stdin)
    # The applications were written for Ray.
    as_ray.install()
    # Last, or a module of the user's could stand in for one that this process has yet to import.
    sys.path.append(os.getcwd())
    sys.argv[0] = "serveConfigV2"
    try:
        with roost.init(order["address"], log_to_driver=False):
            print(json.dumps(deploy(order)))
    except (ConnectionError, RayError, RayServeException) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
