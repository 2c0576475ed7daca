"""For the Dockerfile: install the libraries of some of Roost's extras, at their locked versions.

With `kubernetes`, it also keeps the compiled wheels that pods with other versions of Python need.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

HERE = Path(__file__).parent
NODE_PYTHONS = ("3.11", "3.12", "3.13", "3.14")


def keep_wheels() -> None:
    """Download what can be had. The autoscaler tries again for a node that needs the rest."""
    for version in set(NODE_PYTHONS) - {f"3.{sys.version_info.minor}"}:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        pip += ["--only-binary=:all:", f"--python-version={version}", "--dest", HERE / "wheels"]
        if subprocess.call([*pip, "-r", HERE / "requirements.lock"]):
            print(f"warning: the image has no wheels for nodes with Python {version}")
    # The installed packages serve in place of these.
    for pattern in ("*-none-*.whl", "*-abi3-*.whl"):
        for wheel in HERE.glob(f"wheels/{pattern}"):
            wheel.unlink()


def main(names: list[str]) -> None:
    project = tomllib.loads((HERE / "pyproject.toml").read_text())["project"]
    extras = {
        name: each
        for name, each in project["optional-dependencies"].items()
        if name not in ("dev", "ray")
    }
    if unknown := [name for name in names if name not in extras]:
        sys.exit(f"ROOST_EXTRAS names {', '.join(unknown)}: choose from {', '.join(extras)}")
    if "kubernetes" in names:
        keep_wheels()
    if wanted := [requirement for name in names for requirement in extras[name]]:
        pip = [sys.executable, "-m", "pip", "install", "-c", HERE / "requirements-dev.lock"]
        sys.exit(subprocess.call([*pip, *wanted]))


if __name__ == "__main__":
    main(sys.argv[1].replace(",", " ").split())
