"""Tests that a sample of seeds pass, and that the simulator's runs can be repeated exactly."""

import pytest

from tests.raylet_simulator.run import simulate


@pytest.mark.parametrize("seed", range(60))
def test_a_seed_passes(seed):
    assert simulate(seed).digest


def test_a_trace_does_not_change_the_run():
    lines = []
    assert simulate(7, lines.append) == simulate(7)
    assert any("the programs have ended" in line for line in lines)
