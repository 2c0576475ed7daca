"""What a RayService or Serve's config file deploys, as its reader hands it to the CLI and Serve."""

from typing import Any, NamedTuple

from roost.config.findings import Finding


class ApplicationConfig(NamedTuple):
    """One application of a serveConfigV2. The fields of type `Any` are left for Serve to check."""

    name: str
    import_path: Any
    route_prefix: Any
    runtime_env: Any
    args: Any
    # For each deployment: options in the form that `Deployment.options` takes.
    overrides: dict[str, dict[str, Any]]


class ServeConfig(NamedTuple):
    """A whole serveConfigV2."""

    applications: list[ApplicationConfig]
    # None if the file leaves the proxy as it is.
    http_options: dict[str, Any] | None
    # A percentage, by which every count of replicas is scaled.
    target_capacity: float
    # Warnings about keys that Ray acts on and Roost does not. They are shown only on deploying.
    ignored_keys: list[Finding]


def split_import_path(path: str) -> tuple[str, str] | None:
    """Return the module and attribute of `module:name` or `module.name`, or None for other text."""
    module, _, attribute = path.partition(":") if ":" in path else path.rpartition(".")
    is_valid = module and all(part.isidentifier() for part in attribute.split("."))
    return (module, attribute) if is_valid else None
