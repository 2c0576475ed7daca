"""Reads the applications and HTTP options of a serveConfigV2, for `serve` in this package.

Values are passed on unchecked. Serve checks them, so that a mistake fails only one application.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from roost.config.findings import Finding, warning
from roost.config.serve_config import ApplicationConfig
from roost.config.value import YamlValue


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
    """Return a runtime_env as plain data, with each variable's value kept as text."""
    environment = section.plain() or {}
    if isinstance(environment, dict) and isinstance(environment.get("env_vars"), dict):
        environment["env_vars"] = {
            name: value.plain() if isinstance(value.content, dict | list) else value.text()
            for name, value in section["env_vars"].entries().items()
        }
    return environment


def http_options_of(config: YamlValue) -> dict[str, Any] | None:
    """Return the proxy's options, or None if the file sets none."""
    options = {
        key: value.plain() for key, value in config["http_options"].entries().items() if value.given
    }
    if (location := config["proxy_location"].text()) == "Disabled":
        options["location"] = location
    return options or None


def ignored_keys(section: YamlValue, fixes: Mapping[str, str]) -> Iterator[Finding]:
    """Warn about each key in `fixes` that the section sets: Ray acts on it, and Roost does not."""
    for key, fix in fixes.items():
        if section[key].content and section[key].plain():
            yield warning(section[key], f"Roost does not act on {section[key].name}", fix)


def clash_warnings(
    sections: Sequence[YamlValue], applications: Sequence[ApplicationConfig]
) -> Iterator[Finding]:
    """Warn about applications that share a name or a route."""
    names: dict[str, int] = {}
    routes: dict[str, str] = {}
    for section, (name, import_path, prefix, *_) in zip(sections, applications, strict=True):
        if name in names:
            message = f"the application on line {names[name]} is also called {name}"
            yield warning(section, f"{message}, so this one is not deployed", "Rename one of them.")
            continue
        names[name] = section.line
        if not import_path or not isinstance(prefix, str):
            continue
        if prefix not in routes:
            routes[prefix] = name
        else:
            message = f"applications {routes[prefix]} and {name} both have the route {prefix}"
            fix = "Give each a route_prefix of its own."
            yield warning(section["route_prefix"], f"{message}, so one of them will fail", fix)
