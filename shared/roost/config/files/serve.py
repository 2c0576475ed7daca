"""Reads Serve's config file, which has what a RayService keeps in its serveConfigV2."""

from roost.config.documents import parse_document
from roost.config.findings import Finding
from roost.config.kuberay import manifests
from roost.config.kuberay.serve import read_serve_config
from roost.config.serve_config import ServeConfig

_LIST_THEM = "list each application under `applications`"


def read_serve_file(content: bytes, source: str) -> tuple[ServeConfig, list[Finding]]:
    """Return the file's config, and its findings by line. Errors call the file `source`."""
    document = parse_document(content, source, "Serve config", _LIST_THEM)
    if manifests.is_manifest(document):
        raise document.error("this is a manifest: give it to `roost up` or `roost apply`")
    # A misspelt key must not read as an empty list, which deletes every application.
    if not isinstance(document["applications"].content, list):
        raise document["applications"].error(f"this is not a Serve config: {_LIST_THEM}")
    config, _, findings = read_serve_config(document, for_plan=False)
    return config, sorted([*findings, *config.ignored_keys], key=lambda finding: finding.line)
