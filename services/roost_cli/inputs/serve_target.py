"""Turns the arguments of `roost serve run` and `deploy` into the applications to deploy."""

import os
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from roost.config.files.cluster import STDIN, read_content, source_name
from roost.config.files.serve import read_serve_file
from roost.config.serve_config import ApplicationConfig, ServeConfig, split_import_path
from roost.core.model.errors import InvalidInput
from roost.core.model.phrases import listed
from roost_cli.inputs import cluster_file, runtime_envs
from roost_cli.inputs.cluster_file import FileFinding
from roost_cli.output.messages import warn

_FILE_SUFFIXES = (".yaml", ".yml", ".json")


class TargetOptions(NamedTuple):
    """The options that describe an import path's application. None is one that was not given."""

    name: str | None
    route_prefix: str | None
    runtime_env: Path | None
    runtime_env_json: str | None
    working_dir: str | None


class ServeTarget(NamedTuple):
    """Applications to deploy, and where they come from."""

    config: ServeConfig
    # The file that has the config, or None for an import path.
    file: Path | None
    # The folder whose modules can be imported, as a script's are.
    app_dir: Path


def load(
    target: str, arguments: Sequence[str], options: TargetOptions, app_dir: Path | None
) -> ServeTarget:
    """Read a config file, or make the config of an import path. Findings go to stderr."""
    if app_dir and not app_dir.is_dir():
        raise InvalidInput(f"--app-dir {app_dir} is not a folder")
    if target.endswith(".py"):
        raise InvalidInput(
            f"{target} is a script: name its application, as {Path(target).stem}:app"
        )
    if (
        target == STDIN
        or target.endswith(_FILE_SUFFIXES)
        or "/" in target
        or os.path.isfile(target)
    ):
        file, config = Path(target), _read(Path(target), arguments, options)
        other_folder = str(file.parent)
    else:
        file, config = None, _config_of(target, arguments, options)
        other_folder = config.applications[0].runtime_env.get("working_dir", "")
    if not app_dir:
        is_elsewhere = os.path.isdir(other_folder) and not _imports_from_current_folder(config)
        app_dir = Path(other_folder if is_elsewhere else ".")
    return ServeTarget(config, file, app_dir)


def _read(file: Path, arguments: Sequence[str], options: TargetOptions) -> ServeConfig:
    source = source_name(file)
    config, findings = read_serve_file(read_content(file), source)
    if arguments:
        raise InvalidInput(
            f"arguments go only with an import path: put them under args in {source}"
        )
    given = [key for key, value in options._asdict().items() if value is not None]
    if flags := [f"--{key.replace('_', '-')}" for key in given]:
        warn(f"a config file takes no notice of {listed(flags)}")
    cluster_file.check_findings(source, [FileFinding(source, each) for each in findings])
    return config


def _config_of(import_path: str, arguments: Sequence[str], options: TargetOptions) -> ServeConfig:
    if not split_import_path(import_path):
        raise InvalidInput(f"{import_path} is neither a file nor an import path such as module:app")
    args = {}
    for argument in arguments:
        key, _, args[key] = argument.partition("=")
        if not key or not args[key]:
            raise InvalidInput(f"the argument {argument!r} is not of the form KEY=VALUE")
    application = ApplicationConfig(
        "default" if options.name is None else options.name,
        import_path,
        "/" if options.route_prefix is None else options.route_prefix,
        runtime_envs.load(options.runtime_env, options.working_dir, options.runtime_env_json),
        args,
        overrides={},
    )
    return ServeConfig([application], http_options=None, target_capacity=100, ignored_keys=[])


def _imports_from_current_folder(config: ServeConfig) -> bool:
    paths = (split_import_path(str(each.import_path)) for each in config.applications)
    packages = {path[0].partition(".")[0] for path in paths if path}
    return any(PathFinder.find_spec(name, [os.getcwd()]) for name in packages)
