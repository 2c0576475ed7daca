"""Tests that the indexes by bit mask agree with the fit function."""

import random

import pytest

from roost.core.fit.index import FitIndex, ShapeIndex, mask_of, positions
from roost.core.fit.resources import FreeResources, copies, fill
from roost.core.model.labels import Requirement, parse_selector
from roost.core.model.quantities import to_amounts
from roost.core.model.shapes import Shape

SELECTORS = [{}, {}, {"zone": "a"}, {"zone": "!a"}, {"zone": "in(b,c)"}, {"rack": "!in(a,b)"}]
SELECTORS += [{"zone": "exists()"}, {"rack": "!exists()"}]


def any_shape(rng):
    amounts = {"CPU": [0, 0.5, 1, 3], "GPU": [0, 0, 0.25, 0.6, 1, 2], "disk": [0, 0, 2]}
    shape = Shape.parse({k: rng.choice(v) for k, v in amounts.items()}, rng.choice(SELECTORS))
    shape = shape.limited(rng.choice("kl"), rng.choice([0, 0, 1, 2]))
    return shape.with_choices(map(parse_selector, rng.sample(SELECTORS, rng.choice([0, 0, 2]))))


def any_free(rng, labels=None):
    amounts = {
        "CPU": rng.randint(0, 6),
        "GPU": rng.choice([0, 0.5, 1, 4]),
        "disk": rng.randint(0, 3),
    }
    labels = rng.choice([{}, {"zone": "a"}, {"zone": "b"}]) if labels is None else labels
    free = FreeResources.of(to_amounts(amounts), labels)
    for shape in (any_shape(rng) for _ in range(3)):
        if count := min(copies(free, shape), rng.randint(1, 3)):
            fill(free, shape, count)
    return free


@pytest.mark.parametrize("seed", range(10))
def test_the_nodes_for_a_shape_are_those_that_it_fits_as_nodes_come_and_change(seed):
    rng = random.Random(seed)
    nodes, shapes = [any_free(rng) for _ in range(seed * 3)], [any_shape(rng) for _ in range(20)]
    fit_index = FitIndex(nodes, shapes)
    for _ in range(10):
        for shape in shapes:
            fitting = [at for at, free in enumerate(nodes) if copies(free, shape)]
            assert list(positions(fit_index.fitting(shape))) == fitting
        nodes.insert(at := rng.randint(0, len(nodes)), any_free(rng))
        fit_index.insert(at, nodes[at])
        at = rng.randrange(len(nodes))
        nodes[at] = any_free(rng, nodes[at].labels)
        fit_index.replace(at, nodes[at])


def test_the_shapes_for_a_node_are_those_that_fit_it_by_the_label_values_that_they_list():
    def lists_values(each):
        return isinstance(each, Requirement) and each.values and not each.negated

    rng = random.Random(0)
    shapes = [any_shape(rng) for _ in range(40)]
    fit_index = ShapeIndex(shapes)
    lenient = [Shape(s.amounts, tuple(filter(lists_values, s.selector))) for s in shapes]
    for free in (any_free(rng) for _ in range(100)):
        assert fit_index.fitting(free) == mask_of(copies(free, shape) > 0 for shape in lenient)
