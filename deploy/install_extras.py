"""For the Dockerfile: install the libraries of some of Roost's extras, at their locked versions."""

import subprocess
import sys
import tomllib
from pathlib import Path

HERE = Path(__file__).parent


def main(names: list[str]) -> None:
    project = tomllib.loads((HERE / "pyproject.toml").read_text())["project"]
    extras = {
        name: each
        for name, each in project["optional-dependencies"].items()
        if name not in ("dev", "ray")
    }
    if unknown := [name for name in names if name not in extras]:
        sys.exit(f"ROOST_EXTRAS names {', '.join(unknown)}: choose from {', '.join(extras)}")
    if wanted := [requirement for name in names for requirement in extras[name]]:
        pip = [sys.executable, "-m", "pip", "install", "-c", HERE / "requirements-dev.lock"]
        sys.exit(subprocess.call([*pip, *wanted]))


if __name__ == "__main__":
    main(sys.argv[1].replace(",", " ").split())
