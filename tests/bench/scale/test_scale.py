"""Tests that the scale benchmark still runs, at its smallest size. It checks its own outcome."""

from tests.bench.scale.run import measure
from tests.bench.scale.table import markdown
from tests.bench.scale.workload import Size


def test_a_small_cluster_gets_through_every_phase():
    figures = measure(Size(nodes=20), span_s=0.2)
    assert figures.false_deaths == 0
    assert figures.phases["actor"].operations == 400
    assert "| Live nodes called dead | 0 | 0 |  | 0 | yes |" in markdown(figures, figures)
