"""Deployments and applications as a program declares them. Nothing here touches a cluster."""

import copy
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn, Self, SupportsIndex, overload

from roost._pickled import public
from roost.serve._common.actor_names import checked_name
from roost.serve._deploying.settings import DeploymentSettings
from roost.serve.handle import DeploymentHandle

# The builder sets this while it pickles a constructor's arguments. Pickling visits every nested
# value, so an application at any depth is replaced by its handle.
handle_factory: ContextVar[Callable[["Application"], DeploymentHandle[Any]] | None] = ContextVar(
    "handle_maker", default=None
)


@public("roost.serve")
class Deployment:
    """A class or function, with the options for its replicas. `@serve.deployment` makes one.

    Call `options` for a copy with other options, and `bind` for an application to run.
    `func_or_class` is the plain class or function.
    """

    def __init__(self, func_or_class: Callable[..., Any], name: str) -> None:
        """Internal: use `serve.deployment`."""
        self.func_or_class = func_or_class
        self.name = name
        self._settings = DeploymentSettings()

    @property
    def num_replicas(self) -> int:
        """The number of replicas, unless the deployment autoscales."""
        return self._settings.num_replicas

    @property
    def user_config(self) -> Any:
        """The value that each replica's `reconfigure` method is given, or None."""
        return self._settings.user_config

    @property
    def max_ongoing_requests(self) -> int:
        """The most requests that one replica runs at a time, from all callers together."""
        return self._settings.max_ongoing_requests

    @property
    def max_queued_requests(self) -> int:
        """The most requests that wait in one calling process, or -1 for the caller's default."""
        return self._settings.max_queued_requests

    @property
    def ray_actor_options(self) -> dict[str, Any]:
        """A copy of the options of each replica's actor, such as `num_cpus`."""
        return dict(self._settings.ray_actor_options)

    def options(self, *, name: str | None = None, **given: Any) -> Self:
        """Return a copy with these options changed. They are those of `serve.deployment`.

        None restores an option's default, but keeps the `name`.
        """
        other = copy.copy(self)
        other.name = checked_name("a deployment", self.name if name is None else name)
        other._settings = self._settings.updated(given)
        return other

    def bind(self, /, *args: Any, **kwargs: Any) -> "Application":
        """Return an application whose replicas are constructed with these arguments.

        Another bound deployment among them, however deeply nested, is deployed too, and arrives as
        a `DeploymentHandle`.
        """
        if (args or kwargs) and not inspect.isclass(self.func_or_class):
            raise ValueError(f"{self.name} is a function, so it has no constructor's arguments")
        return Application(self, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"a deployment is not called directly: use {self.name}.bind()")

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise TypeError(
            f"cannot inherit from the deployment {self.name}: inherit from its func_or_class"
        )

    def __repr__(self) -> str:
        return f"Deployment(name={self.name})"


@public("roost.serve")
class Application:
    """A deployment bound to its arguments, which may include other bound deployments.

    `Deployment.bind` returns one. Give it to `serve.run`, or to another deployment's `bind`.
    """

    def __init__(self, bound: Deployment, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Internal: use `Deployment.bind`."""
        self._deployment = bound
        self._args = args
        self._kwargs = kwargs

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if make := handle_factory.get():
            return make(self).__reduce__()
        return super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"Application({self._deployment.name})"


@overload
def deployment(func_or_class: Callable[..., Any], /, **given: Any) -> Deployment: ...
@overload
def deployment(**given: Any) -> Callable[[Callable[..., Any]], Deployment]: ...
@public("roost.serve")
def deployment(func_or_class: Any = None, /, **given: Any) -> Any:
    """Make a `Deployment` of a class or function, as `@deployment` or `@deployment(options)`.

    The options, with their defaults:

    - `name`: that of the class or function.
    - `num_replicas` (1): a number, or "auto". `autoscaling_config` is a dict or an
      `AutoscalingConfig`.
    - `ray_actor_options` (1 CPU): each replica's resources, `label_selector`, `runtime_env` and
      `priority`.
    - `placement_group_bundles`, `placement_group_strategy` and
      `placement_group_bundle_label_selector`: a placement group for each replica.
    - `max_replicas_per_node`: no limit by default.
    - `user_config`: a JSON value for the method `reconfigure`, which changes without a restart.
    - `max_ongoing_requests` (5) for a replica, and `max_queued_requests` (-1) for a caller.
    - `health_check_period_s` (10) and `health_check_timeout_s` (30): for the method `check_health`.
    - `graceful_shutdown_timeout_s` (20) and `graceful_shutdown_wait_loop_s` (0): the most and the
      least time that a stopping replica gets.
    - `max_constructor_retry_count` (20): the most failed starts in a row before deploying fails.
    """
    # Invalid options are refused here, before the decorator is applied.
    DeploymentSettings().updated({key: value for key, value in given.items() if key != "name"})

    def decorate(target: Any) -> Deployment:
        if isinstance(target, Deployment) or not (
            inspect.isclass(target) or inspect.isroutine(target)
        ):
            raise TypeError(f"serve.deployment takes a plain class or function, not {target!r}")
        return Deployment(target, target.__name__).options(**given)

    return decorate if func_or_class is None else decorate(func_or_class)
