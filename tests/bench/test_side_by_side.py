"""Tests the side-by-side benchmark, without Ray, and with no time asserted."""

import json
import os
import sys

import pytest

from tests.bench.side_by_side import report
from tests.bench.side_by_side.measures import MEASURES, Row
from tests.support.isolation import ROOT, NoIsolation, isolating_command, run_isolated

BENCHMARK = (sys.executable, "-m", "tests.bench.side_by_side")
ROOST_ONCE = ("--only=roost", "--quick", "--rounds=1")


@pytest.fixture
def namespaces():
    try:
        isolating_command()
    except NoIsolation as error:
        pytest.skip(str(error))


def test_every_measure_runs_on_roost(namespaces, sandbox):
    done = sandbox.run(*BENCHMARK, *ROOST_ONCE, "--json", cwd=ROOT, timeout=110)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    figures = {row["title"]: row["medians"]["roost"] for row in result["rows"]}
    assert set(figures) == {r.title for m in MEASURES.values() if not m.needs_wheel for r in m.rows}
    assert figures.pop("those plans: demands left unplaced") == 0
    assert all(figure > 0 for figure in figures.values())
    assert all(f"| {title} |" in report.markdown(result) for title in figures)
    assert not list(sandbox.temporary.iterdir())


def test_a_trial_sees_no_other_network_and_leaves_nothing(namespaces, tmp_path):
    # The sleep inherits the pipe, so the pipe ends only if the sleep does.
    script = "sleep 1000 & touch /dev/shm/$0; echo $PPID $(readlink /proc/self/ns/net)"
    name, (reading, writing) = f"left-by-{os.getpid()}", os.pipe()
    with open(reading) as output:
        with open(writing, "w") as log:
            assert run_isolated(["sh", "-c", script, name], tmp_path, log, timeout_s=60) == 0
        parent, network = output.read().split()
    assert parent == "1"
    assert network != os.readlink("/proc/self/ns/net")
    assert not os.path.exists(f"/dev/shm/{name}")


def test_it_refuses_to_run_where_it_cannot_have_namespaces(sandbox):
    done = sandbox.run(*BENCHMARK, *ROOST_ONCE, cwd=ROOT, env={"PATH": str(sandbox.temporary)})
    assert (done.returncode, done.stdout) == (1, "")
    assert "`unshare` is not on PATH" in done.stderr


def test_a_driver_refuses_to_run_outside_them(sandbox):
    driver = f"{BENCHMARK[-1]}.driver"
    done = sandbox.run(sys.executable, "-m", driver, "roost", 1, "quick", "planning", cwd=ROOT)
    assert done.returncode == 1
    assert "only in namespaces of its own" in done.stderr


@pytest.mark.parametrize(
    ("target", "holds"),
    [
        ({"at_most": 0.25}, True),
        ({"at_most": 0.2}, False),
        ({"at_least": 0.25}, True),
        ({"at_least": 5}, False),
        ({}, None),
    ],
)
def test_the_ratio_is_of_medians_and_leaves_out_a_failed_trial(target, holds):
    rounds = [
        {"roost": {"time": 1}, "ray": {"time": 10}},
        {"roost": {"time": 9}, "ray": {}},
        {"roost": {"time": 2}, "ray": {"time": 6}},
    ]
    row = report.summary(Row("time", **target), rounds)
    assert (row["medians"], row["ratio"], row["holds"]) == ({"roost": 2, "ray": 8}, 0.25, holds)
    assert row["round_ratios"] == [1 / 10, 2 / 6]
