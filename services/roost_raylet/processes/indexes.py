"""Tells uv which package indexes to use, from an environment's options and pip's own settings.

uv does not read pip's files or variables, so the installer process translates them here.
"""

import argparse
import configparser
import os
import re
import shlex
import sys
from collections.abc import Mapping

from msgspec.structs import replace

from roost.config.requirements import expand
from roost.protocol import Packages

# Each entry has an option's names, uv's variable for it, and the separator of several values there.
# With no separator, the last value wins.
_SETTINGS = [
    (("--index-url", "-i"), "UV_INDEX_URL", ""),
    (("--extra-index-url",), "UV_EXTRA_INDEX_URL", " "),
    (("--find-links", "-f"), "UV_FIND_LINKS", ","),
    (("--trusted-host",), "UV_INSECURE_HOST", " "),
    (("--cert",), "SSL_CERT_FILE", ""),
    (("--index",), "UV_INDEX", " "),
    (("--default-index",), "UV_DEFAULT_INDEX", ""),
]
_OPTION_NAMES = [name for names, _, _ in _SETTINGS for name in names]
_TRUE = ("1", "true", "yes", "on")
# In a requirements file, uv ignores some of these, and lets the node's settings override the rest.
_OPTION_LINE = re.compile("|".join([*_OPTION_NAMES, "--pre$", "--require-hashes"]))


def with_options_lifted(packages: Packages, variables: Mapping[str, str]) -> Packages:
    """Move option lines from the requirements to the options. The existing options still win."""
    lifted = [line for line in packages.requirements if _OPTION_LINE.match(line)]
    rest = tuple(line for line in packages.requirements if not _OPTION_LINE.match(line))
    words = []
    for line in lifted:
        words += shlex.split(line)
    words += packages.options
    options = tuple(expand(word, variables) for word in words)
    return replace(packages, requirements=rest, options=options)


def uv_settings(
    packages: Packages, variables: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return uv's options and variables. A URL goes in a variable, as it may have a password."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for names, variable, _ in _SETTINGS:
        parser.add_argument(*names, dest=variable, action="append", default=[])
    try:
        given, options = parser.parse_known_args(packages.options)
    except argparse.ArgumentError as error:
        raise ValueError(f"in the install options, {error}") from None
    pip = _pip_settings(variables) if packages.tool == "pip" else {}
    settings = {}
    for names, variable, separator in _SETTINGS:
        if variables.get(variable):
            values = [variables[variable]]
        else:
            from_pip = pip.get(names[0].removeprefix("--"), "").split()
            values = [location for location in from_pip if _is_usable(location)]
        values += getattr(given, variable)
        if values:
            settings[variable] = separator.join(values) if separator else values[-1]
    if pip.get("no-index", "").lower() in _TRUE and "--no-index" not in options:
        options.append("--no-index")
    if packages.tool == "pip":
        # pip takes the best version from all its indexes, and requirements are written for that.
        settings["UV_INDEX_STRATEGY"] = variables.get("UV_INDEX_STRATEGY", "unsafe-best-match")
    return options, settings


def _pip_settings(variables: Mapping[str, str]) -> dict[str, str]:
    """Return pip's settings from its files and its PIP_ variables, by option name."""
    user = variables.get("XDG_CONFIG_HOME") or "~/.config"
    named = variables.get("PIP_CONFIG_FILE", "")
    files = [f"{folder}/pip.conf" for folder in ("/etc", "~/.pip", f"{user}/pip", sys.prefix)]
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read([] if named == os.devnull else map(os.path.expanduser, [*files, named]))
    except configparser.Error as error:
        raise ValueError(f"cannot read pip's settings: {error}") from None
    found = []
    for section in ("global", "install"):
        if parser.has_section(section):
            found += parser.items(section)
    for name, text in variables.items():
        if name.startswith("PIP_"):
            found.append((name.removeprefix("PIP_"), text))
    return {name.lower().replace("_", "-"): text for name, text in found}


def _is_usable(location: str) -> bool:
    """False for a local folder that does not exist, which pip skips and uv would fail on."""
    path = location.removeprefix("file://")
    return not path.startswith("/") or os.path.exists(path)
