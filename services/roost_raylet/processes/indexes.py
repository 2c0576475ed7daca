"""Where uv looks for packages. It does not read pip's settings, so they are translated for it."""

import argparse
import configparser
import os
import re
import shlex
import sys
from collections.abc import Mapping

from msgspec.structs import replace

from roost.protocol import Packages
from roost.sdk.runtime_env.requirements import expand

# An option's names, uv's variable for it, and what separates several values there.
_SETTINGS = [
    (("--index-url", "-i"), "UV_INDEX_URL", ""),
    (("--extra-index-url",), "UV_EXTRA_INDEX_URL", " "),
    (("--find-links", "-f"), "UV_FIND_LINKS", ","),
    (("--trusted-host",), "UV_INSECURE_HOST", " "),
    (("--cert",), "SSL_CERT_FILE", ""),
    (("--index",), "UV_INDEX", " "),
    (("--default-index",), "UV_DEFAULT_INDEX", ""),
]
_TRUE = ("1", "true", "yes", "on")
# In a requirements file, uv passes over some of these, and lets the node's settings beat the rest.
_OPTION_LINE = re.compile(
    "|".join([*(name for names, _, _ in _SETTINGS for name in names), "--pre$", "--require-hashes"])
)


def with_options_lifted(packages: Packages, variables: Mapping[str, str]) -> Packages:
    """Those among its requirements join its other options, which still have the last word."""
    lifted = [line for line in packages.requirements if _OPTION_LINE.match(line)]
    rest = tuple(line for line in packages.requirements if not _OPTION_LINE.match(line))
    words = [*(word for line in lifted for word in shlex.split(line)), *packages.options]
    options = tuple(expand(word, variables) for word in words)
    return replace(packages, requirements=rest, options=options)


def uv_settings(
    packages: Packages, variables: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Options and variables. An address goes in a variable, as it may hold a password."""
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
        from_pip = filter(_is_there, pip.get(names[0].removeprefix("--"), "").split())
        values = [variables[variable]] if variables.get(variable) else list(from_pip)
        if values := values + getattr(given, variable):
            settings[variable] = separator.join(values) if separator else values[-1]
    if pip.get("no-index", "").lower() in _TRUE and "--no-index" not in options:
        options.append("--no-index")
    if packages.tool == "pip":
        # pip takes the best version from all its indexes, and requirements are written for that.
        settings["UV_INDEX_STRATEGY"] = variables.get("UV_INDEX_STRATEGY", "unsafe-best-match")
    return options, settings


def _pip_settings(variables: Mapping[str, str]) -> dict[str, str]:
    user = variables.get("XDG_CONFIG_HOME") or "~/.config"
    named = variables.get("PIP_CONFIG_FILE", "")
    files = [f"{folder}/pip.conf" for folder in ("/etc", "~/.pip", f"{user}/pip", sys.prefix)]
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read([] if named == os.devnull else map(os.path.expanduser, [*files, named]))
    except configparser.Error as error:
        raise ValueError(f"cannot read pip's settings: {error}") from None
    found = [
        entry
        for section in ("global", "install")
        if parser.has_section(section)
        for entry in parser.items(section)
    ]
    found += [(name[4:], text) for name, text in variables.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): text for name, text in found}


def _is_there(place: str) -> bool:
    """pip passes over a folder that does not exist, where uv would fail."""
    path = place.removeprefix("file://")
    return not path.startswith("/") or os.path.exists(path)
