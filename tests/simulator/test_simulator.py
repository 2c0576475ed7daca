"""Tests that a sample of seeds pass, and that the simulator's runs can be repeated exactly."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from roost.core.fold import leases
from tests.simulator.__main__ import main
from tests.simulator.run import simulate

# These once failed.
PINNED_SEEDS = (78, 128, 169, 1225, 2548)


@pytest.mark.parametrize("seed", [*range(40), *PINNED_SEEDS])
def test_a_seed_passes(seed):
    assert simulate(seed).reached["events", "node_joined"]


def test_a_seed_gives_the_same_log_whatever_the_hash_seed_and_the_jobs():
    def last_line(hash_seed, jobs):
        command = [sys.executable, "-m", "tests.simulator", "--from=40", "--seeds=15", jobs]
        env, root = os.environ | {"PYTHONHASHSEED": hash_seed}, Path(__file__).parents[2]
        return subprocess.check_output(command, env=env, cwd=root, text=True).splitlines()[-1]

    first = last_line("1", "--jobs=1")
    assert first.startswith("Their logs are")
    assert last_line("2", "--jobs=2") == first


def test_a_trace_does_not_change_the_run():
    lines = []
    assert simulate(7, lines.append) == simulate(7)
    assert any("the faults heal" in line for line in lines)


def test_a_failure_prints_the_command_that_repeats_it(monkeypatch, capsys):
    monkeypatch.setattr(leases, "use_changed", lambda state, node: None)
    assert main(["--seeds", "5"]) == 1
    lines = capsys.readouterr().out.splitlines()
    command = next(line for line in lines if "python -m tests.simulator --seed" in line)
    with pytest.raises(AssertionError):
        main(command.split()[-2:])
    assert "node_joined head" in capsys.readouterr().out
