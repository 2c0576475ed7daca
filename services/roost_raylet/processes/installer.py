"""Builds one artifact of a runtime environment: it unpacks an archive, or installs packages.

It runs in a child of the fork server, and builds in the folder that its request names. Packages go
into a virtual environment, by uv, on top of the node's own. What it prints is the build's log.
"""

import importlib.metadata
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
import venv
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import uv

from roost import protocol as p
from roost.exceptions import RayError
from roost.ray_compat.distribution import METADATA
from roost.ray_compat.wheel import API_VERSION
from roost.sdk.client import fetching
from roost.sdk.client.runtime import process
from roost.sdk.client.session import CountedRef, Session
from roost.sdk.client.transport import Transport
from roost.sdk.runtime_env import archives, requirements
from roost_raylet.processes.activation import site_packages
from roost_raylet.processes.indexes import uv_settings, with_options_lifted

_DOWNLOADER = "roost_raylet.environments.download"
# This file marks the metadata that stands for a node's package, and is removed after the install.
_PLACEHOLDER_MARKER = "ROOST_STAND_IN"
_ANY_WHEEL = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
# A requirement for one of Ray's libraries, which only the real wheel can meet.
_NEEDS_WHEEL = re.compile(r"ray\s*\[[^]]*\b(air|all|data|rllib|train|tune)\b", re.IGNORECASE)
# One odd version, as some systems' own packages have, would make uv refuse them all.
_VALID_VERSION = re.compile(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9.]+)?")


def run(
    request: p.Unpack | p.Install,
    transport: Transport,
    welcome: p.Welcome,
    messages: Iterator[p.Message],
) -> NoReturn:
    """Carry out the request and exit, with status 1 if it failed."""
    try:
        if isinstance(request, p.Unpack) and request.archive.url:
            # A URL may contain a password, so it goes on no command line.
            command = [sys.executable, "-P", "-m", _DOWNLOADER, request.folder]
            subprocess.run(command, input=request.archive.url.encode(), check=True)
        elif isinstance(request, p.Unpack) and request.archive.file:
            content = Path(request.archive.file).read_bytes()
            archives.unpack(content, Path(request.folder), request.archive.name)
        elif isinstance(request, p.Unpack):
            process.session = session = Session(transport, welcome)
            session.start(messages, lambda _: None)
            ref = CountedRef(request.archive.object_id, session)
            (content,) = fetching.get_all([ref], None, lend_cpu=False)
            archives.unpack(content, Path(request.folder), request.archive.name)
        else:
            _install(request)
    except subprocess.CalledProcessError:
        os._exit(1)
    except OSError as error:
        print(f"{error.filename or request.folder}: {error.strerror}", flush=True)
        os._exit(1)
    except (ValueError, RuntimeError, RayError, zipfile.BadZipFile, zlib.error) as error:
        print(error, flush=True)
        os._exit(1)
    os._exit(0)


def _install(request: p.Install) -> None:
    """Create a virtual environment, and install in it what the node's own packages lack."""
    venv.create(request.folder, symlinks=True)
    packages = Path(site_packages(request.folder))
    node_sites = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        node_sites.append(site.getusersitepackages())
    # This name sorts last, so the node's packages come behind all of the environment's.
    (packages / "~node.pth").write_text(
        "".join(f"import site; site.addsitedir({folder!a})\n" for folder in node_sites)
    )
    wanted = requirements.with_included(request.packages, request.cwd, os.environ)
    wanted = with_options_lifted(wanted, os.environ)
    needs_wheel = any(map(_NEEDS_WHEEL.match, wanted.requirements))
    _add_placeholders(packages, roost_is_ray=request.as_ray and not needs_wheel)
    with tempfile.TemporaryDirectory(dir=request.folder) as scratch:
        options, settings = uv_settings(wanted, os.environ)
        if wanted.constraints:
            constraints = Path(scratch, "constraints.txt")
            constraints.write_text("\n".join(wanted.constraints), encoding="utf-8")
            options += ["--constraint", str(constraints)]
        # uv's cache would outgrow any limit, so it goes with this build unless the user has one.
        variables = {"UV_CACHE_DIR": scratch, **os.environ, **settings, "TMPDIR": scratch}
        python = ["--python", f"{request.folder}/bin/python", "--color", "never", "--no-progress"]

        def call_uv(*words: str, given: str = "") -> None:
            command = [uv.find_uv_bin(), "pip", *words, *python]
            subprocess.run(
                command, input=given.encode(), cwd=request.cwd, env=variables, check=True
            )

        # A requirement may contain a password, so it goes on no command line.
        call_uv("install", "-r", "-", *options, given="\n".join(wanted.requirements))
        if wanted.check:
            call_uv("check")
    for marker in list(packages.glob(f"*.dist-info/{_PLACEHOLDER_MARKER}")):
        shutil.rmtree(marker.parent)


def _add_placeholders(packages: Path, roost_is_ray: bool) -> None:
    """Copy in the metadata of the node's packages, so that uv takes them to be installed.

    uv sees only this folder. It then fetches just the packages that are missing, or of which
    another version is wanted. With `roost_is_ray`, Roost counts as `ray` on a node that has none.
    """
    distributions = list(_node_packages())
    if roost_is_ray:
        distributions.append(("ray", API_VERSION, METADATA))
    seen = set()
    for given_name, version, text in distributions:
        name = re.sub(r"[-_.]+", "_", given_name).lower()
        if name in seen:
            continue
        seen.add(name)
        folder = packages / f"{name}-{version}.dist-info"
        folder.mkdir()
        files = {"METADATA": text, "WHEEL": _ANY_WHEEL, _PLACEHOLDER_MARKER: ""}
        files["RECORD"] = "".join(f"{folder.name}/{file},,\n" for file in (*files, "RECORD"))
        for file, content in files.items():
            (folder / file).write_text(content, encoding="utf-8")


def _node_packages() -> Iterator[tuple[str, str, str]]:
    """Yield the name, version and metadata of each package that this process can import."""
    for found in importlib.metadata.distributions(path=sys.path):
        text = found.read_text("METADATA")
        if text and found.name and _VALID_VERSION.fullmatch(found.version):
            yield found.name, found.version, text
