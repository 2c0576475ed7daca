"""Runs the programs in `programs` under `--as-ray`, and checks what they asked the adapter for."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from roost.ray_compat import refusals, wheel
from tests.support.isolation import run_isolated
from tests.support.sandbox import ROOST

PROGRAMS = Path(__file__).with_name("programs")
# A head with no CPU and no workers. The third node replaces one that a program kills.
FROM_ZERO = {
    "max_workers": 3,
    "head_node_type": "head",
    "available_node_types": {
        "head": {"resources": {"CPU": 0}},
        "cpu": {"resources": {"CPU": 2}, "max_workers": 3},
    },
}
TIMEOUT_S = 300


class Runner:
    """Runs commands that can reach only loopback. `folder` is their HOME and working folder."""

    def __init__(self, folder):
        self.folder = folder
        self._refused = folder / "refused-names"

    def program(self, name, *arguments, cluster=FROM_ZERO, **options):
        """Run `programs/NAME`, or any absolute path, on a new cluster. See `command`."""
        file = self.folder / "cluster.yaml"
        file.write_text(json.dumps(cluster))
        run = (*ROOST, "run", "--as-ray", "--cluster", file)
        return self.command(*run, PROGRAMS / name, *arguments, **options)

    def command(self, *words, env=None, status=0, may_refuse=(), timeout_s=TIMEOUT_S):
        """Run a command, and return all that it printed.

        Fails unless it ends with `status`. Fails too if the wheel's code asked for a name that the
        adapter refused, even if the error was swallowed, unless the name is in `may_refuse`.
        """
        env = {refusals.RECORD_VARIABLE: str(self._refused)} | (env or {})
        with tempfile.TemporaryFile() as log:
            try:
                ended = run_isolated(list(map(str, words)), self.folder, log, timeout_s, env)
            except subprocess.TimeoutExpired:
                ended = f"not done after {timeout_s} s"
            log.seek(0)
            output = log.read().decode(errors="replace")
        # pytest shows this only when the test has failed.
        print(output)
        assert ended == status
        assert [each for each in self._refused_to_wheel() if each[0] not in may_refuse] == []
        return output

    def _refused_to_wheel(self):
        """Return each refused name that the wheel's own code asked for, with the place."""
        lines = self._refused.read_text().splitlines() if self._refused.exists() else []
        folder = f"{os.sep}ray{os.sep}"
        return sorted({tuple(line.split("\t")) for line in lines if folder in line})


def wheel_folder(series):
    """Return the folder in which `make test-libraries` has put a wheel, such as 2.59's."""
    installed = wheel.find()
    packages = Path(installed.folder).parent
    is_installed = installed.version.startswith(f"{series}.")
    return packages if is_installed else packages.parents[2] / "wheels" / series
