"""Builds an application: stores each deployment's code and arguments, and makes its spec.

This runs where the user's code can be imported: in the driver for `serve.run`, and in a task on the
head for an import path. A spec's version is a digest of all that needs new replicas.
"""

import hashlib
import importlib
import inspect
import pickle
import traceback
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import roost
from roost import ObjectRef, cloudpickle
from roost._pickled import pickled_as
from roost.config.serve_config import split_import_path
from roost.core.model.spelling import closest
from roost.sdk.runtime_env.environments import uploaded
from roost.serve._common.messages import ImportSource, LiveConfig
from roost.serve._common.tracebacks import hide_own_frames
from roost.serve._deploying.deployment import Application, Deployment, handle_factory
from roost.serve._deploying.settings import DeploymentSettings
from roost.serve._ingress.decorator import prepare_routes
from roost.serve.handle import DeploymentHandle

_VERSION_CHARACTERS = 12


@pickled_as("ServePlan")
class DeploymentSpec(NamedTuple):
    """All that the controller knows of a deployment. It loads without the user's modules."""

    # Replicas of one version differ at most in their live config.
    version: str
    settings: DeploymentSettings
    live_config: LiveConfig
    resources: dict[str, float]
    # The names of the deployments that it gets handles to, directly or through other deployments.
    callees: frozenset[str] = frozenset()


@pickled_as("ServeCode")
class DeploymentCode(NamedTuple):
    """What a replica is built from: the class or function, its arguments and its environment."""

    target: ObjectRef[Any]
    arguments: ObjectRef[Any]
    runtime_env: dict[str, Any]


@pickled_as("ServeBuilt")
class BuiltApplication(NamedTuple):
    """An application's deployments by name, ready to release. Callees come before callers."""

    ingress: str
    specs: dict[str, DeploymentSpec]
    code: dict[str, DeploymentCode]

    def salted(self, salt: object) -> "BuiltApplication":
        """Return a copy whose versions match only those of a build with the same salt."""
        specs = {
            name: spec._replace(version=_digest(spec.version, salt))
            for name, spec in self.specs.items()
        }
        return self._replace(specs=specs)


def build(application: Application, app_name: str) -> BuiltApplication:
    """Build an application that this process has declared."""
    return _ApplicationBuilder(app_name, None).build(application)


def build_import(source: ImportSource, app_name: str) -> BuiltApplication | str:
    """Import and build an application, or return the text of the error.

    This runs as a task that has the source's runtime environment.
    """
    try:
        return _build_import(source, app_name)
    except BaseException as error:
        hide_own_frames(error)
        return "".join(traceback.format_exception(error)).rstrip()


def import_application(import_path: str, args: Mapping[str, Any]) -> Application:
    """Import an application, or the function that makes it from `args`, and return it."""
    found = _import_attribute(import_path)
    if isinstance(found, Deployment):
        raise TypeError(f"{import_path} is a deployment: name what its bind() returns")
    if callable(found):
        found = _call_builder(found, import_path, args)
    elif args:
        raise ValueError(f"args are for a function that builds, and {import_path} is none")
    if not isinstance(found, Application):
        raise TypeError(
            f"{import_path} gives a {type(found).__name__}, and not an application, which "
            "is what a deployment's bind() returns"
        )
    return found


def _build_import(source: ImportSource, app_name: str) -> BuiltApplication:
    found = import_application(source.import_path, source.args)
    built = _ApplicationBuilder(app_name, source).build(found)
    for name in source.overrides.keys() - built.specs.keys():
        meant = closest(name, built.specs)
        hint = f"did you mean {meant!r}?" if meant else f"it has {', '.join(built.specs)}"
        raise ValueError(f"{source.import_path} has no deployment named {name!r}; {hint}")
    return built


class _ApplicationBuilder:
    """Walks one application's bound deployments, and builds each of them once."""

    def __init__(self, app_name: str, source: ImportSource | None) -> None:
        self._app_name = app_name
        self._source = source
        self._names: dict[Application, str] = {}
        self._plans: dict[str, DeploymentSpec] = {}
        self._code: dict[str, DeploymentCode] = {}

    def build(self, application: Application) -> BuiltApplication:
        return BuiltApplication(
            self._handle_to(application).deployment_name, self._plans, self._code
        )

    def _handle_to(self, application: Application) -> DeploymentHandle[Any]:
        """Return a handle to a bound deployment, which is built the first time that it is met."""
        if application not in self._names:
            self._names[application] = self._add(application)
        return DeploymentHandle(self._names[application], self._app_name)

    def _add(self, application: Application) -> str:
        """Build a bound deployment after those in its arguments, and return its unique name."""
        declared, source = application._deployment, self._source
        callees: set[str] = set()

        def handle_to(callee: Application) -> DeploymentHandle[Any]:
            handle = self._handle_to(callee)
            callees.update([handle.deployment_name], self._plans[handle.deployment_name].callees)
            return handle

        pickled_arguments = _PickledArguments((application._args, application._kwargs), handle_to)
        arguments = _put(pickled_arguments, f"the arguments of {declared.name}")
        name, copies = declared.name, 0
        while name in self._plans:
            copies += 1
            name = f"{declared.name}_{copies}"
        settings, target = self._settings_of(declared, name), declared.func_or_class
        actor_options = dict(settings.ray_actor_options)
        runtime_env = _merge_runtime_envs(
            source.runtime_env if source else {}, uploaded(actor_options.pop("runtime_env", {}))
        )
        prepare_routes(target)
        self._code[name] = DeploymentCode(
            _put(target, f"the code of {name}"), arguments, runtime_env
        )
        # Imported code is identified by its path, since its pickle differs from process to process.
        identity = (
            _identity_of(source) if source else (_hash_code(target), pickled_arguments.digest)
        )
        groups = (settings.placement_group_bundles, settings.placement_group_strategy)
        placement = (actor_options, runtime_env, groups, settings.bundle_selectors())
        config = None if settings.user_config is None else cloudpickle.dumps(settings.user_config)
        self._plans[name] = DeploymentSpec(
            _digest(identity, placement, settings.max_replicas_per_node),
            replace(settings, ray_actor_options=actor_options, user_config=None),
            LiveConfig(config, settings.max_ongoing_requests),
            settings.resources(),
            frozenset(callees),
        )
        return name

    def _settings_of(self, declared: Deployment, name: str) -> DeploymentSettings:
        """Return the declared settings, with a manifest's overrides and target capacity applied."""
        if (source := self._source) is None:
            return declared._settings
        try:
            settings = declared._settings.updated(source.overrides.get(name, {}))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise ValueError(f"the options of the deployment {name}: {error}") from None
        percent = source.target_capacity
        return settings if percent is None else settings.scaled(percent)


class _PickledArguments:
    """A constructor's arguments, pickled with a handle in place of each bound deployment.

    They are nested as a pickle of their own, so a replica gets a private copy, in which even large
    arrays can be written. `digest` is set once they have been pickled.
    """

    def __init__(
        self, value: object, handle_to: Callable[[Application], DeploymentHandle[Any]]
    ) -> None:
        self._value = value
        self._handle_to = handle_to
        self.digest = ""

    def __reduce__(self) -> tuple[Any, ...]:
        token = handle_factory.set(self._handle_to)
        try:
            data = cloudpickle.dumps(self._value)
        finally:
            handle_factory.reset(token)
        self.digest = hashlib.sha256(data).hexdigest()
        return pickle.loads, (data,)


def _put(value: object, what: str) -> ObjectRef[Any]:
    """Store a value in the cluster. A TypeError names it as `what` if it cannot be pickled."""
    token = handle_factory.set(None)
    try:
        return roost.put(value)
    except TypeError as error:
        raise TypeError(f"could not serialize {what}: {error.__cause__ or error}") from None
    finally:
        handle_factory.reset(token)


def _identity_of(source: ImportSource) -> tuple[object, object]:
    return source.import_path.replace(":", "."), source.args


def _hash_code(target: object) -> str:
    token = handle_factory.set(None)
    try:
        return hashlib.sha256(cloudpickle.dumps(target)).hexdigest()
    finally:
        handle_factory.reset(token)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(_with_sorted_keys(parts)).encode()).hexdigest()[:_VERSION_CHARACTERS]


def _with_sorted_keys(value: object) -> object:
    """Return the value with its mappings sorted, so that their order does not change a digest."""
    if isinstance(value, Mapping):
        return sorted((repr(key), _with_sorted_keys(each)) for key, each in value.items())
    return list(map(_with_sorted_keys, value)) if isinstance(value, list | tuple) else value


def _merge_runtime_envs(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return `own` on top of `base`, by the rules for inheriting a runtime environment."""
    replaced = ("pip", "uv") if own.keys() & {"pip", "uv"} else ()
    merged = {key: value for key, value in base.items() if key not in replaced} | dict(own)
    if "env_vars" in merged:
        merged["env_vars"] = {**base.get("env_vars", {}), **own.get("env_vars", {})}
    return merged


def _import_attribute(path: str) -> Any:
    """Return the object that `module:name` or `module.name` names."""
    if not (parts := split_import_path(path)):
        raise ValueError(f"the import_path {path!r} is not of the form module:name")
    module_name, attribute = parts
    found = importlib.import_module(module_name)
    for part in attribute.split("."):
        found = getattr(found, part)
    return found


def _call_builder(builder: Callable[..., Any], import_path: str, args: Mapping[str, Any]) -> Any:
    """Call a function that builds an application from `args`.

    Its one parameter gets a dict, or the pydantic model that it is annotated with.
    """
    parameters = list(inspect.signature(builder).parameters.values())
    if len(parameters) != 1:
        raise TypeError(f"{import_path} must take one parameter, for the args")
    annotation = parameters[0].annotation
    if isinstance(annotation, str):
        holder = types.SimpleNamespace(__annotations__={"args": annotation})
        try:
            annotation = typing.get_type_hints(holder, getattr(builder, "__globals__", {}))["args"]
        except NameError:
            annotation = None
    return builder(getattr(annotation, "model_validate", dict)(args))
