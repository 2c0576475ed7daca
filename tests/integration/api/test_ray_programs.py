"""Tests that programs written for Ray print under `--as-ray` what they print on Ray.

Each `.txt` in tests/programs is what its program printed on Ray 2.60, on the same three nodes, less
the notices of crashes and retries that Ray adds.
"""

from pathlib import Path

import pytest

from tests.support.driving import cluster_of

PROGRAMS = sorted((Path(__file__).parents[2] / "programs").glob("*.py"))


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    file = cluster_of({"CPU": 0}, a={"CPU": 2, "GPU": 1}, b={"CPU": 2, "GPU": 1})
    for zone in "ab":
        file["available_node_types"][zone]["labels"] = {"zone": zone}
    return start_module_cluster(file)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.stem)
def test_a_program_prints_what_it_does_on_ray(cluster, program):
    done = cluster.roost("run", "--as-ray", program)
    assert (done.returncode, done.stdout) == (0, program.with_suffix(".txt").read_text()), (
        done.stderr
    )
