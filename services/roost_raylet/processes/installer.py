"""In a process of its own: build one part of a runtime environment. What it prints is the log."""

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
from roost.sdk.client import fetching
from roost.sdk.client.runtime import process
from roost.sdk.client.session import CountedRef, Session
from roost.sdk.client.transport import Transport
from roost.sdk.runtime_env import archives, requirements
from roost_raylet.processes.activation import site_packages
from roost_raylet.processes.indexes import uv_settings, with_options_lifted

_STAND_IN = "ROOST_STAND_IN"
_ANY_WHEEL = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
# The release whose API Roost has. A Ray program's requirements often name it.
_RAY = "ray", "2.60.0", "Metadata-Version: 2.1\nName: ray\nVersion: 2.60.0\n"
# One odd version, as some systems' own packages have, would make uv refuse them all.
_SOUND_VERSION = re.compile(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9.]+)?")


def run(
    order: p.Unpack | p.Install,
    transport: Transport,
    welcome: p.Welcome,
    messages: Iterator[p.Message],
) -> NoReturn:
    try:
        if isinstance(order, p.Unpack) and order.archive.url:
            from roost.sdk.runtime_env import downloads

            downloads.unpack(order.archive, Path(order.folder))
        elif isinstance(order, p.Unpack):
            process.session = session = Session(transport, welcome)
            session.start(messages, lambda _: None)
            ref = CountedRef(order.archive.object_id, session)
            (content,) = fetching.get_all([ref], None, lend_cpu=False)
            archives.unpack(content, Path(order.folder), order.archive.name)
        else:
            _install(order)
    except subprocess.CalledProcessError:
        os._exit(1)
    except OSError as error:
        print(f"{error.filename or order.folder}: {error.strerror}", flush=True)
        os._exit(1)
    except (ValueError, RuntimeError, RayError, zipfile.BadZipFile, zlib.error) as error:
        print(error, flush=True)
        os._exit(1)
    os._exit(0)


def _install(order: p.Install) -> None:
    venv.create(order.folder, symlinks=True)
    packages = Path(site_packages(order.folder))
    node_sites = site.getsitepackages() + [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)
    # It is read last, so the node's packages come behind all of the environment's.
    (packages / "~node.pth").write_text(
        "".join(f"import site; site.addsitedir({folder!a})\n" for folder in node_sites)
    )
    _add_stand_ins(packages, order.as_ray)
    wanted = requirements.with_included(order.packages, order.cwd, os.environ)
    wanted = with_options_lifted(wanted, os.environ)
    with tempfile.TemporaryDirectory(dir=order.folder) as scratch:
        options, settings = uv_settings(wanted, os.environ)
        if wanted.constraints:
            (constraints := Path(scratch, "constraints.txt")).write_text(
                "\n".join(wanted.constraints), encoding="utf-8"
            )
            options += ["--constraint", str(constraints)]
        # uv's cache would outgrow any limit, so it goes with this build unless the user has one.
        variables = {"UV_CACHE_DIR": scratch, **os.environ, **settings, "TMPDIR": scratch}
        python = ["--python", f"{order.folder}/bin/python", "--color", "never", "--no-progress"]

        def call_uv(*words: str, given: str = "") -> None:
            command = [uv.find_uv_bin(), "pip", *words, *python]
            subprocess.run(command, input=given.encode(), cwd=order.cwd, env=variables, check=True)

        # A requirement may hold a password, so it goes on no command line.
        call_uv("install", "-r", "-", *options, given="\n".join(wanted.requirements))
        if wanted.check:
            call_uv("check")
    for mark in list(packages.glob(f"*.dist-info/{_STAND_IN}")):
        shutil.rmtree(mark.parent)


def _add_stand_ins(packages: Path, as_ray: bool) -> None:
    """uv sees only this folder. With their metadata here, it takes the node's packages as given.

    It then fetches just those that are missing, or of which another version is wanted.
    """
    seen = set()
    for name, version, text in [_RAY] * as_ray + list(_node_packages()):
        if (name := re.sub(r"[-_.]+", "_", name).lower()) not in seen:
            seen.add(name)
            (folder := packages / f"{name}-{version}.dist-info").mkdir()
            files = {"METADATA": text, "WHEEL": _ANY_WHEEL, _STAND_IN: ""}
            files["RECORD"] = "".join(f"{folder.name}/{file},,\n" for file in (*files, "RECORD"))
            for file, content in files.items():
                (folder / file).write_text(content, encoding="utf-8")


def _node_packages() -> Iterator[tuple[str, str, str]]:
    """The name, version and metadata of each."""
    for found in importlib.metadata.distributions(path=sys.path):
        text = found.read_text("METADATA")
        if text and found.name and _SOUND_VERSION.fullmatch(found.version):
            yield found.name, found.version, text
