"""Tests that a sample of seeds pass, and that the simulator's runs can be repeated exactly."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.raylet_simulator.run import simulate


@pytest.mark.parametrize("seed", range(36))
def test_a_seed_passes(seed):
    assert simulate(seed).digest


def test_a_seed_gives_the_same_run_whatever_the_hash_seed_and_the_jobs():
    def last_line(hash_seed, jobs):
        command = [sys.executable, "-m", "tests.raylet_simulator", "--from=36", "--seeds=24", jobs]
        env, root = os.environ | {"PYTHONHASHSEED": hash_seed}, Path(__file__).parents[2]
        return subprocess.check_output(command, env=env, cwd=root, text=True).splitlines()[-1]

    first = last_line("1", "--jobs=1")
    assert first.startswith("Their logs are")
    assert last_line("2", "--jobs=2") == first


def test_a_trace_does_not_change_the_run():
    lines = []
    assert simulate(7, lines.append) == simulate(7)
    assert any("the programs have ended" in line for line in lines)
