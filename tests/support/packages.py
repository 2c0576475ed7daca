"""Builds Python packages for the tests of runtime environments, so that those need no index."""

import textwrap
import zipfile

# A build backend that appends its pid to `builds`, and then waits for the file `go`.
_BACKEND = """
import os, pathlib, shutil, time

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    with open("builds", "a") as builds:
        print(os.getpid(), file=builds)
    while not os.path.exists("go"):
        time.sleep(0.01)
    if problem := pathlib.Path("go").read_text():
        raise SystemExit(problem)
    (wheel,) = pathlib.Path().glob("*.whl")
    shutil.copy(wheel, wheel_directory)
    return wheel.name
"""


def wheel(folder, name, version="1", files=None, requires=()):
    """Write a wheel and return its path. Without `files` it has one module, which sets VERSION."""
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = (files or {f"{name}.py": f"VERSION = {version!r}"}) | {
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {each}\n" for each in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    return str(zip_of(path, files))


def zip_of(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def tree(folder, files):
    """Write `files`, given by relative path, under `folder`, and return the folder."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(content), encoding="utf-8")
    return folder


class SlowPackage:
    """A source package, `slow`, whose build lasts until the test lets it end."""

    def __init__(self, folder):
        project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
        self.folder = tree(folder, {"backend.py": _BACKEND, "pyproject.toml": project})
        wheel(folder, "slow")
        self.runtime_env = {"pip": [str(folder)]}

    def builds(self):
        """Return the pid of each build that has begun."""
        path = self.folder / "builds"
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    def finish(self, problem=""):
        """Let the builds end. They fail with `problem` as their message, if one is given."""
        tree(self.folder, {"draft": problem})
        (self.folder / "draft").rename(self.folder / "go")
