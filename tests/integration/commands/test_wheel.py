"""Tests that the built wheel has the files that it must."""

import sys
import zipfile
from pathlib import Path

from roost_dashboard.routes import STATIC

TOP = Path(__file__).parents[3]


def test_it_holds_every_service_and_every_file_of_the_page(sandbox):
    build = "-m", "hatchling", "build", "--target=wheel", f"--directory={sandbox.folder}"
    done = sandbox.run(sys.executable, *build, cwd=TOP)
    assert done.returncode == 0, done.stderr
    (wheel,) = sandbox.folder.glob("*.whl")
    files = {str(p.relative_to(STATIC.parents[1])) for p in STATIC.rglob("*") if p.is_file()}
    assert "roost_dashboard/static/index.html" in files
    files |= {f"{p.parent.name}/{p.name}" for p in TOP.glob("services/*/__main__.py")}
    assert "roost_supervisor/__main__.py" in files
    with zipfile.ZipFile(wheel) as archive:
        assert files <= set(archive.namelist())
