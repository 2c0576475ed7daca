"""Reads the environment of a job or an application from options such as --runtime-env."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roost.core.model.errors import InvalidInput
from roost_cli.output.messages import warn

if TYPE_CHECKING:
    from roost.config.value import YamlValue


def variables(pairs: Sequence[str]) -> dict[str, str]:
    """Parse the values of --env. No error repeats one, as it may be a secret."""
    found = {}
    for number, pair in enumerate(pairs, 1):
        name, equals, value = pair.partition("=")
        if not name or not equals:
            raise InvalidInput(f"--env takes NAME=VALUE, but number {number} of them has no NAME=")
        if name in found:
            raise InvalidInput(f"--env gives {name} twice")
        found[name] = value
    return found


def load(file: Path | None, working_dir: str | None, text: str | None = None) -> dict[str, Any]:
    """Return the checked runtime_env of a file or a text, with `working_dir` in place of its own.

    As in Ray, relative paths start in the current folder.
    """
    runtime_env: dict[str, Any] = {}
    if file and text is not None:
        raise InvalidInput("give --runtime-env or --runtime-env-json, and not both")
    if file or text is not None:
        from roost.config.documents import parse_document
        from roost.config.files.cluster import read_content, source_name

        content, source = (text or "").encode(), "--runtime-env-json"
        if file:
            content, source = read_content(file), source_name(file)
        section = parse_document(content, source, "runtime_env", "give a mapping")
        runtime_env = checked(section, skipped=() if working_dir is None else ("working_dir",))
    if working_dir is not None:
        runtime_env["working_dir"] = _checked_entry("working_dir", working_dir, {})
    return runtime_env


def checked(section: "YamlValue", skipped: Sequence[str] = ()) -> dict[str, Any]:
    """Return a runtime_env that stands in a file, checked. An error names the entry's line."""
    from roost.config.kuberay.applications import runtime_env_of

    entries, given = section.entries(), runtime_env_of(section)
    runtime_env: dict[str, Any] = {}
    for key, entry in entries.items():
        if entry.content is not None and key not in skipped:
            with entry.locating_errors():
                runtime_env[key] = _checked_entry(key, given[key], runtime_env)
    return runtime_env


def _checked_entry(key: str, value: Any, others: dict[str, Any]) -> Any:
    from roost.config.runtime_env import checked_entry

    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            value = checked_entry(key, value, others)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InvalidInput(str(error)) from None
    for each in caught:
        warn(str(each.message))
    return value
