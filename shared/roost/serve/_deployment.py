"""Internal. Deployments and applications as a program declares them."""

import copy
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn, Self, SupportsIndex, overload

from roost._pickled import public
from roost.serve._names import checked_name
from roost.serve._settings import Settings
from roost.serve.handle import DeploymentHandle

# Set while a constructor's arguments are pickled, which finds the applications at any depth.
handle_maker: ContextVar[Callable[["Application"], DeploymentHandle[Any]] | None] = ContextVar(
    "handle_maker", default=None
)


@public("roost.serve")
class Deployment:
    """A class or function, with the options for its replicas."""

    def __init__(self, func_or_class: Callable[..., Any], name: str) -> None:
        """Internal: use `serve.deployment`."""
        self.func_or_class = func_or_class
        self.name = name
        self._settings = Settings()

    @property
    def num_replicas(self) -> int:
        return self._settings.num_replicas

    @property
    def user_config(self) -> Any:
        return self._settings.user_config

    @property
    def max_ongoing_requests(self) -> int:
        return self._settings.max_ongoing_requests

    @property
    def max_queued_requests(self) -> int:
        return self._settings.max_queued_requests

    @property
    def ray_actor_options(self) -> dict[str, Any]:
        return dict(self._settings.ray_actor_options)

    def options(self, *, name: str | None = None, **given: Any) -> Self:
        """The same deployment with other options."""
        other = copy.copy(self)
        other.name = checked_name("a deployment", self.name if name is None else name)
        other._settings = self._settings.updated(given)
        return other

    def bind(self, /, *args: Any, **kwargs: Any) -> "Application":
        """Give the constructor's arguments. An application among them arrives as its handle."""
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
    """A bound deployment, with those among its arguments. It is what `serve.run` takes."""

    def __init__(self, bound: Deployment, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Internal: use `Deployment.bind`."""
        self._deployment = bound
        self._args = args
        self._kwargs = kwargs

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if make := handle_maker.get():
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
    """Make a deployment of a class or function, as `@deployment` or `@deployment(options)`."""
    Settings().updated({key: value for key, value in given.items() if key != "name"})

    def decorate(target: Any) -> Deployment:
        if isinstance(target, Deployment) or not (
            inspect.isclass(target) or inspect.isroutine(target)
        ):
            raise TypeError(f"serve.deployment takes a plain class or function, not {target!r}")
        return Deployment(target, target.__name__).options(**given)

    return decorate if func_or_class is None else decorate(func_or_class)
