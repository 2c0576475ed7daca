"""Every name of Ray's core in the source of the libraries resolves, in each supported release."""

import json
import os
import sys

import pytest

from roost.ray_compat import versions
from tests.libraries.running import PROGRAMS, wheel_folder
from tests.support.isolation import ROOT

# The files that may use what Roost lacks, each with the start of those names.
EXCUSED = {
    # Ray's own tests use these.
    "rllib/conftest.py": "ray.tests",
    "tune/utils/mock.py": "ray.autoscaler._private",
    "tune/utils/release_test_util.py": "ray._private.test_utils",
    # Only Ray Client, or the start of one of Ray's own processes, reaches these.
    "_private/accelerators/neuron.py": "ray.util.accelerators.AWS_NEURON_CORE",
    "_private/client_mode_hook.py": "ray.util.client.ray.",
    "_private/ray_logging/__init__.py": "ray._private.utils.open_log",
    # Roost supports neither `ray.llm` nor Ray on Spark, and the import says so.
    "data/llm.py": "ray.llm",
    "data/read_api.py": "ray.util.spark",
    "data/_internal/datasource/databricks_credentials.py": "ray.util.spark",
}


@pytest.mark.parametrize("series", versions.SUPPORTED)
def test_the_adapter_has_every_name_that_the_libraries_use(runner, series):
    scan = (sys.executable, "-m", "roost.ray_compat.as_ray", PROGRAMS / "scan_names.py")
    runner.command(*scan, env={"PYTHONPATH": f"{wheel_folder(series)}{os.pathsep}{ROOT}"})
    found = json.loads((runner.folder / "missing.json").read_text())
    missing = {(name, file) for name, files in found["missing"].items() for file in files}
    excused = {(name, file) for name, file in missing if name.startswith(EXCUSED.get(file, ()))}
    assert found["version"].startswith(f"{series}.")
    assert sorted(missing - excused) == []
    assert excused, "the scan finds nothing, not even what is known to be missing"
