"""Make a virtual environment with pip in it, even where Python was packaged without ensurepip."""

import importlib.util
import shutil
import subprocess
import sys
import venv

OLDEST = (3, 11)


def main(folder: str) -> None:
    if sys.version_info < OLDEST:
        sys.exit("Roost needs Python 3.11 or later. Name one: make PYTHON=python3.12")
    if importlib.util.find_spec("ensurepip"):
        venv.create(folder, symlinks=True, with_pip=True)
    elif importlib.util.find_spec("pip"):
        venv.create(folder, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", f"{folder}/bin/python"]
        subprocess.run([*pip, "install", "--quiet", "pip"], check=True)
    else:
        package = "python{}.{}-venv".format(*sys.version_info)
        install = ["sh", "scripts/apt-get.sh", "install", "-y", package]
        if not shutil.which("apt-get") or subprocess.run(install).returncode:
            sys.exit(f"This Python has neither ensurepip nor pip: install {package}")
        venv.create(folder, symlinks=True, with_pip=True)


if __name__ == "__main__":
    main(sys.argv[1])
