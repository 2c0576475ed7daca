"""What a serveConfigV2 deploys. Serve itself checks it, so that a slip fails one application."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from roost.config.findings import Finding
from roost.config.keys import warning
from roost.config.value import YamlValue


class ApplicationConfig(NamedTuple):
    name: str
    import_path: Any
    route_prefix: Any
    runtime_env: Any
    args: Any
    # By deployment: options in the form that `Deployment.options` takes.
    overrides: dict[str, dict[str, Any]]


class ServeConfig(NamedTuple):
    applications: list[ApplicationConfig]
    # None if the file leaves the proxy as it is.
    http_options: dict[str, Any] | None
    # A percentage.
    target_capacity: float
    # The keys that Ray acts on and Roost does not. They matter only to whoever deploys.
    passed_over: list[Finding]


def read_application(section: YamlValue, overrides: dict[str, dict[str, Any]]) -> ApplicationConfig:
    prefix = section["route_prefix"]
    return ApplicationConfig(
        section["name"].text("default"),
        section["import_path"].plain(),
        # An explicit null is an application with no route.
        prefix.plain() if "route_prefix" in section.entries() else "/",
        runtime_env_of(section["runtime_env"]),
        section["args"].plain() or {},
        overrides,
    )


def runtime_env_of(section: YamlValue) -> Any:
    """A variable's value is text, however YAML would read it."""
    environment = section.plain() or {}
    if isinstance(environment, dict) and isinstance(environment.get("env_vars"), dict):
        environment["env_vars"] = {
            name: value.plain() if isinstance(value.content, dict | list) else value.text()
            for name, value in section["env_vars"].entries().items()
        }
    return environment


def http_options_of(config: YamlValue) -> dict[str, Any] | None:
    options = {
        key: value.plain() for key, value in config["http_options"].entries().items() if value.given
    }
    if (location := config["proxy_location"].text()) == "Disabled":
        options["location"] = location
    return options or None


def passed_over(section: YamlValue, fixes: Mapping[str, str]) -> Iterator[Finding]:
    for key, fix in fixes.items():
        if section[key].content and section[key].plain():
            yield warning(section[key], f"Roost does not act on {section[key].name}", fix)


def clashes(
    sections: Sequence[YamlValue], applications: Sequence[ApplicationConfig]
) -> Iterator[Finding]:
    names: dict[str, int] = {}
    routes: dict[str, str] = {}
    for section, (name, import_path, prefix, *_) in zip(sections, applications, strict=True):
        if name in names:
            message = f"the application on line {names[name]} is also called {name}"
            yield warning(section, f"{message}, so this one is not deployed", "Rename one of them.")
            continue
        names[name] = section.line
        if import_path and isinstance(prefix, str) and routes.setdefault(prefix, name) != name:
            message = f"applications {routes[prefix]} and {name} both have the route {prefix}"
            fix = "Give each a route_prefix of its own."
            yield warning(section["route_prefix"], f"{message}, so one of them will fail", fix)
