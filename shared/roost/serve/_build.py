"""Internal. Turns an application into what a release holds, where its code can be imported."""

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
from roost.core.model.spelling import closest
from roost.sdk.runtime_env.environments import uploaded
from roost.serve._deployment import Application, Deployment, handle_maker
from roost.serve._http.ingress import prepare_routes
from roost.serve._records import Import, Tuning
from roost.serve._settings import Settings
from roost.serve._tracebacks import hide_own_frames
from roost.serve.handle import DeploymentHandle

_VERSION_CHARACTERS = 12


@pickled_as("ServePlan")
class Plan(NamedTuple):
    """All that the controller knows of a deployment. It needs none of the user's modules."""

    # Replicas of one version differ at most in their tuning.
    version: str
    settings: Settings
    tuning: Tuning
    resources: dict[str, float]
    # The deployments among its arguments, and among theirs.
    callees: frozenset[str] = frozenset()


@pickled_as("ServeCode")
class Code(NamedTuple):
    target: ObjectRef[Any]
    arguments: ObjectRef[Any]
    runtime_env: dict[str, Any]


@pickled_as("ServeBuilt")
class Built(NamedTuple):
    ingress: str
    plans: dict[str, Plan]
    code: dict[str, Code]

    def salted(self, salt: object) -> "Built":
        """With versions that no replica has, unless it was built with the same salt."""
        plans = {
            name: plan._replace(version=_digest(plan.version, salt))
            for name, plan in self.plans.items()
        }
        return self._replace(plans=plans)


def build(application: Application, app_name: str) -> Built:
    return _Builder(app_name, None).build(application)


def build_import(source: Import, app_name: str) -> Built | str:
    """In a task that has the source's runtime environment. A text says why it could not."""
    try:
        return _build_import(source, app_name)
    except BaseException as error:
        hide_own_frames(error)
        return "".join(traceback.format_exception(error)).rstrip()


def _build_import(source: Import, app_name: str) -> Built:
    found = _imported(source.import_path)
    if isinstance(found, Deployment):
        raise TypeError(f"{source.import_path} is a deployment: name what its bind() returns")
    if callable(found):
        found = _call_builder(found, source)
    elif source.args:
        raise ValueError(f"args are for a function that builds, and {source.import_path} is none")
    if not isinstance(found, Application):
        raise TypeError(
            f"{source.import_path} gives a {type(found).__name__}, and not an application, which "
            "is what a deployment's bind() returns"
        )
    built = _Builder(app_name, source).build(found)
    for name in source.overrides.keys() - built.plans.keys():
        meant = closest(name, built.plans)
        hint = f"did you mean {meant!r}?" if meant else f"it has {', '.join(built.plans)}"
        raise ValueError(f"{source.import_path} has no deployment named {name!r}; {hint}")
    return built


class _Builder:
    def __init__(self, app_name: str, source: Import | None) -> None:
        self._app_name = app_name
        self._source = source
        self._names: dict[Application, str] = {}
        self._plans: dict[str, Plan] = {}
        self._code: dict[str, Code] = {}

    def build(self, application: Application) -> Built:
        return Built(self._handle_to(application).deployment_name, self._plans, self._code)

    def _handle_to(self, application: Application) -> DeploymentHandle[Any]:
        if application not in self._names:
            self._names[application] = self._add(application)
        return DeploymentHandle(self._names[application], self._app_name)

    def _add(self, application: Application) -> str:
        declared, source = application._deployment, self._source
        callees: set[str] = set()

        def handle_to(callee: Application) -> DeploymentHandle[Any]:
            handle = self._handle_to(callee)
            callees.update([handle.deployment_name], self._plans[handle.deployment_name].callees)
            return handle

        given = _Copied((application._args, application._kwargs), handle_to)
        arguments = _put(given, f"the arguments of {declared.name}")
        name, copies = declared.name, 0
        while name in self._plans:
            name = f"{declared.name}_{(copies := copies + 1)}"
        settings, target = self._settings_of(declared, name), declared.func_or_class
        actor_options = dict(settings.ray_actor_options)
        runtime_env = _on_top(
            source.runtime_env if source else {}, uploaded(actor_options.pop("runtime_env", {}))
        )
        prepare_routes(target)
        self._code[name] = Code(_put(target, f"the code of {name}"), arguments, runtime_env)
        # Another process would pickle the same imported code otherwise.
        identity = _identity_of(source) if source else (_hash(target), given.digest)
        groups = (settings.placement_group_bundles, settings.placement_group_strategy)
        placing = (actor_options, runtime_env, groups, settings.bundle_selectors())
        config = None if settings.user_config is None else cloudpickle.dumps(settings.user_config)
        self._plans[name] = Plan(
            _digest(identity, placing, settings.max_replicas_per_node),
            replace(settings, ray_actor_options=actor_options, user_config=None),
            Tuning(config, settings.max_ongoing_requests),
            settings.resources(),
            frozenset(callees),
        )
        return name

    def _settings_of(self, declared: Deployment, name: str) -> Settings:
        if (source := self._source) is None:
            return declared._settings
        try:
            settings = declared._settings.updated(source.overrides.get(name, {}))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise ValueError(f"the options of the deployment {name}: {error}") from None
        percent = source.target_capacity
        return settings if percent is None else settings.scaled(percent)


class _Copied:
    """Unpickles as a private copy of its value, in which even large arrays can be written."""

    def __init__(
        self, value: object, handle_to: Callable[[Application], DeploymentHandle[Any]]
    ) -> None:
        self._value = value
        self._handle_to = handle_to
        self.digest = ""

    def __reduce__(self) -> tuple[Any, ...]:
        outer = handle_maker.set(self._handle_to)
        try:
            data = cloudpickle.dumps(self._value)
        finally:
            handle_maker.reset(outer)
        self.digest = hashlib.sha256(data).hexdigest()
        return pickle.loads, (data,)


def _put(value: object, what: str) -> ObjectRef[Any]:
    outer = handle_maker.set(None)
    try:
        return roost.put(value)
    except TypeError as error:
        raise TypeError(f"could not serialize {what}: {error.__cause__ or error}") from None
    finally:
        handle_maker.reset(outer)


def _identity_of(source: Import) -> tuple[object, object]:
    return source.import_path.replace(":", "."), source.args


def _hash(target: object) -> str:
    outer = handle_maker.set(None)
    try:
        return hashlib.sha256(cloudpickle.dumps(target)).hexdigest()
    finally:
        handle_maker.reset(outer)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(_ordered(parts)).encode()).hexdigest()[:_VERSION_CHARACTERS]


def _ordered(value: object) -> object:
    """The order of a mapping's keys is no change."""
    if isinstance(value, Mapping):
        return sorted((repr(key), _ordered(each)) for key, each in value.items())
    return list(map(_ordered, value)) if isinstance(value, list | tuple) else value


def _on_top(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """As a runtime environment is inherited."""
    replaced = ("pip", "uv") if own.keys() & {"pip", "uv"} else ()
    merged = {key: value for key, value in base.items() if key not in replaced} | dict(own)
    if "env_vars" in merged:
        merged["env_vars"] = {**base.get("env_vars", {}), **own.get("env_vars", {})}
    return merged


def _imported(path: str) -> Any:
    module_name, _, attribute = path.partition(":") if ":" in path else path.rpartition(".")
    if not all(part.isidentifier() for part in attribute.split(".")) or not module_name:
        raise ValueError(f"the import_path {path!r} is not of the form module:name")
    found = importlib.import_module(module_name)
    for part in attribute.split("."):
        found = getattr(found, part)
    return found


def _call_builder(builder: Callable[..., Any], source: Import) -> Any:
    """Its one parameter gets a dict, or the pydantic model that it is annotated with."""
    parameters = list(inspect.signature(builder).parameters.values())
    if len(parameters) != 1:
        raise TypeError(f"{source.import_path} must take one parameter, for the args")
    kind = parameters[0].annotation
    if isinstance(kind, str):
        only = types.SimpleNamespace(__annotations__={"args": kind})
        try:
            kind = typing.get_type_hints(only, getattr(builder, "__globals__", {}))["args"]
        except NameError:
            kind = None
    return builder(getattr(kind, "model_validate", dict)(source.args))
