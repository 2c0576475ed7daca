"""`JobConfig`, and the check that `init` makes of one."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from roost._pickled import public
from roost._unsupported import refusal
from roost.sdk.runtime_env.validation import check_runtime_env

_LIFETIMES = ("detached", "non_detached")


@public("roost.job_config")
class JobConfig:
    """The settings of a job, for `init(job_config=...)`.

    - `runtime_env` and `ray_namespace` apply unless `init` is given its own.
    - `code_search_path` lists folders on the nodes, which go on each worker's `sys.path`.
    - With `default_actor_lifetime="detached"`, actors outlive the job unless they say otherwise.
    - `metadata` maps text to text, and is shown with the job in the status.
    """

    def __init__(
        self,
        jvm_options: Sequence[str] | None = None,
        code_search_path: Sequence[str] | None = None,
        runtime_env: dict[str, Any] | None = None,
        _client_job: bool = False,
        metadata: dict[str, str] | None = None,
        ray_namespace: str | None = None,
        default_actor_lifetime: str = "non_detached",
        _disable_job_level_lineage_reconstruction: bool = False,
        _py_driver_sys_path: Sequence[str] | None = None,
    ) -> None:
        if jvm_options:
            raise NotImplementedError(refusal("jvm_options"))
        if _disable_job_level_lineage_reconstruction:
            raise NotImplementedError(refusal("_disable_job_level_lineage_reconstruction"))
        self.code_search_path = _checked_folders("code_search_path", code_search_path)
        self._py_driver_sys_path = _checked_folders("_py_driver_sys_path", _py_driver_sys_path)
        self.metadata = metadata or {}
        self.ray_namespace = ray_namespace
        self.set_runtime_env(runtime_env)
        self.set_default_actor_lifetime(default_actor_lifetime)

    @classmethod
    def from_json(cls, job_config_json: Mapping[str, Any]) -> Self:
        """Return a config with the runtime_env, metadata and other settings of a parsed dict."""
        get = job_config_json.get
        return cls(
            get("jvm_options"),
            get("code_search_path"),
            get("runtime_env"),
            metadata=get("metadata"),
            ray_namespace=get("ray_namespace"),
            _disable_job_level_lineage_reconstruction=bool(
                get("disable_job_level_lineage_reconstruction")
            ),
            _py_driver_sys_path=get("py_driver_sys_path"),
        )

    def set_metadata(self, key: str, value: str) -> None:
        """Add an entry to the metadata, or replace one."""
        self.metadata[key] = value

    def set_runtime_env(self, runtime_env: dict[str, Any] | None, validate: bool = False) -> None:
        """Replace the runtime environment. With `validate` it is checked now, and not by `init`."""
        given = runtime_env or {}
        self.runtime_env = check_runtime_env("runtime_env", given) if validate else given

    def set_ray_namespace(self, ray_namespace: str) -> None:
        """Replace the namespace."""
        self.ray_namespace = ray_namespace

    def set_py_logging_config(self, logging_config: object = None) -> None:
        """Raise NotImplementedError for any config but None."""
        if logging_config is not None:
            raise NotImplementedError(refusal("logging_config"))

    def set_default_actor_lifetime(self, default_actor_lifetime: str) -> None:
        """Choose "detached" or "non_detached" for the actors that state no `lifetime`."""
        if default_actor_lifetime not in _LIFETIMES:
            raise ValueError(
                f"default_actor_lifetime is {default_actor_lifetime!r}; it must be 'detached' or "
                "'non_detached'"
            )
        self._detaches_actors = default_actor_lifetime == "detached"


def checked_job_config(given: object) -> JobConfig:
    """Return `init`'s `job_config`, or the default one. Its attributes may have been changed."""
    if given is None:
        return JobConfig()
    if not isinstance(given, JobConfig):
        raise TypeError(f"job_config must be a JobConfig, not {type(given).__name__}")
    _checked_folders("code_search_path", given.code_search_path)
    if not isinstance(given.metadata, Mapping) or not all(
        isinstance(text, str) for entry in given.metadata.items() for text in entry
    ):
        raise TypeError("the metadata of job_config must map str to str")
    return given


def search_path_of(config: JobConfig) -> tuple[str, ...]:
    """Return the folders in which the job's workers look for code, as absolute paths."""
    return tuple(map(os.path.abspath, [*config.code_search_path, *config._py_driver_sys_path]))


def _checked_folders(name: str, given: Sequence[str] | None) -> list[str]:
    folders = given or []
    if not isinstance(folders, list | tuple) or not all(
        isinstance(each, str | os.PathLike) for each in folders
    ):
        raise TypeError(f"{name} must be a list of folders, not {given!r}")
    paths = list(map(os.fsdecode, folders))
    for path in paths:
        if not path.isprintable() or os.pathsep in path:
            raise ValueError(f"{name} has {path!r}, which PYTHONPATH cannot hold")
    return paths
