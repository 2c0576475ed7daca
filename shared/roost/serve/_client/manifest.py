"""The driver that deploys a config's applications, without waiting for them to run.

`roost up`, `apply` and `serve deploy` run this module as a program in the applications' folder,
which stands for a script's. The request comes on stdin, because it holds environment values, and
the result goes to stdout. Both are JSON.
"""

import contextlib
import json
import os
import re
import sys
from typing import Any

import roost
from roost import serve
from roost.config.serve_config import ApplicationConfig
from roost.exceptions import RayError
from roost.ray_compat import as_ray
from roost.sdk.runtime_env.validation import check_runtime_env
from roost.serve._client import proxy_lifecycle, releases
from roost.serve._common.messages import ImportSource
from roost.serve._common.route_prefixes import checked_route_prefix
from roost.serve.config import HTTPOptions
from roost.serve.exceptions import RayServeException

BAD_INPUT = (ValueError, TypeError, NotImplementedError, RayServeException)


def deploy(request: dict[str, Any]) -> dict[str, Any]:
    """Deploy the listed applications, delete the imported ones that are not, and start the proxy.

    An application with invalid options is marked as failed, and the others are still deployed.
    """
    applications: dict[str, ApplicationConfig] = {}
    for fields in request["applications"]:
        applications.setdefault(fields[0], ApplicationConfig(*fields))
    releases.get_or_start_controller()
    # Deleting comes first, so that the routes of those applications are free for the new ones.
    deleted = [name for name in releases.imported_applications() if name not in applications]
    for name in deleted:
        serve.delete(name, _blocking=False)
    refused, serials = {}, {}
    for name, application in applications.items():
        try:
            with contextlib.chdir(request["paths_start_at"]):
                source = _import_source_of(
                    application, request["target_capacity"], request["private_paths"]
                )
                route_prefix = checked_route_prefix(application.route_prefix)
                serials[name] = releases.deploy_import(name, route_prefix, source)
        except BAD_INPUT as error:
            refused[name] = str(error)
            # The name may be what is invalid, and then no failure can be recorded under it.
            with contextlib.suppress(ValueError):
                releases.record_failed_import(name, str(error))
    problems = [f"application {name} has failed: {cause}" for name, cause in refused.items()]
    if applications and (cause := _apply_http_options(request["http_options"])):
        problems.append(f"http_options are not in force: {cause}")
    proxy = proxy_lifecycle.proxy_info()
    outcome = {"serials": serials, "refused": refused, "deleted": deleted}
    return outcome | {"url": proxy.url if proxy else None, "problems": problems}


def _apply_http_options(http_options: dict[str, Any] | None) -> str:
    """Run the proxy with these options, or with None its present ones. Return the error, or ""."""
    try:
        if http_options is None and (running := proxy_lifecycle.proxy_info()):
            proxy_lifecycle.replace_proxy(running.options)
        else:
            proxy_lifecycle.replace_proxy(HTTPOptions(**(http_options or {})))
    except BAD_INPUT as error:
        return str(error)
    return ""


def _import_source_of(
    application: ApplicationConfig, percent: float, private_paths: list[str]
) -> ImportSource:
    """Check one application of the manifest, and return what the cluster is to import."""
    if not application.import_path or not isinstance(application.import_path, str):
        raise ValueError("it needs an import_path, such as module:app")
    if not isinstance(application.args, dict):
        raise TypeError("its args must be a mapping")
    for options in application.overrides.values():
        _exclude_paths(options.get("ray_actor_options", {}).get("runtime_env"), private_paths)
    check_runtime_env("runtime_env", application.runtime_env)
    _exclude_paths(application.runtime_env, private_paths)
    return ImportSource(
        application.import_path,
        application.args,
        application.runtime_env,
        application.overrides,
        target_capacity=None if percent == 100 else percent,
    )


def _exclude_paths(runtime_env: Any, paths: list[str]) -> None:
    """Add to the runtime environment's `excludes` those of `paths` that are in its `working_dir`.

    They are the manifest and the state directory, whose changes must not restart any replica.
    """
    if not isinstance(runtime_env, dict) or not isinstance(runtime_env.get("working_dir"), str):
        return
    folder = os.path.realpath(os.path.expanduser(runtime_env["working_dir"])) + os.sep
    inside = [path.removeprefix(folder) for path in paths if path.startswith(folder)]
    if inside and isinstance(given := runtime_env.get("excludes") or [], list):
        escaped_paths = [re.sub(r"[][*?\\ ]", r"\\\g<0>", path) for path in inside]
        runtime_env["excludes"] = [*given, *(f"/{path}" for path in escaped_paths)]


def main() -> None:
    """Join the cluster, deploy the request on stdin, and print the outcome as JSON."""
    request = json.load(sys.stdin)
    # The applications were written for Ray.
    as_ray.install()
    # The folder goes last, so that a user's module cannot shadow one that this process has yet to
    # import.
    sys.path.append(os.getcwd())
    sys.argv[0] = "serveConfigV2"
    try:
        with roost.init(request["address"], log_to_driver=False):
            print(json.dumps(deploy(request)))
    except (ConnectionError, RayError, RayServeException) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
