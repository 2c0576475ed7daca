"""Tests that users' amounts, selectors and bundles are read exactly, or refused clearly."""

from decimal import Decimal

import pytest

from roost.core.model.errors import InvalidInput
from roost.core.model.labels import parse_selector
from roost.core.model.quantities import ONE, format_amount, to_amounts, to_units
from roost.core.model.shapes import Shape, Strategy, check_bundles


@pytest.mark.parametrize(
    ("value", "units"),
    [
        (0.1, 1000),
        (0.57, 5700),
        (0.1 * 3, 3000),
        (0.33339, 3333),
        (0.0001, 1),
        (130e9, 130 * 10**13),
        (2**49 + 1, (2**49 + 1) * ONE),
        (Decimal("1.5"), 15000),
    ],
)
def test_amounts_are_exact(value, units):
    assert to_units(value, "CPU") == units


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"CPU": -1}, "CPU cannot be negative"),
        ({"CPU": float("nan")}, "CPU must be finite"),
        ({"memory": float("inf")}, "memory must be finite"),
        ({"memory": 10**400}, "past the limit"),
        ({"CPU": 0.00001}, "smallest amount above zero is 0.0001"),
        ({"CPU": "2"}, "CPU must be a number"),
        ({"CPU": True}, "CPU must be a number"),
        ({"GPU": 1.5}, "GPU is 1.5: use a share of one device"),
        ({"TPU": 2.25}, "TPU is 2.25"),
        ({"": 1}, "name must be some text"),
        ({1: 1, "CPU": 1}, "name must be some text"),
        (["CPU"], "must map names to amounts"),
    ],
)
def test_a_bad_amount_is_named(resources, message):
    with pytest.raises(InvalidInput, match=message):
        Shape.parse(resources)


def test_equal_shapes_are_equal_however_they_were_written():
    one = Shape.parse({"GPU": 0, "b": 1.5, "CPU": 1}, {"z": "in(b, a)", "k": "!in(v)"})
    assert one == Shape.parse({"CPU": 1.0, "b": 1.5}, {"k": "!v", "z": "in(a,b)"})
    assert Shape.from_proto(one.to_proto()) == one
    assert str(one) == "{CPU: 1, b: 1.5} where k=!v, z=in(a,b)"


@pytest.mark.parametrize(
    ("size", "text"),
    [(64, "64"), (2**36, "64Gi"), (3 * 2**29, "1.5Gi"), (2**30 + 1, "1073741825")],
)
def test_bytes_are_shortened_only_where_nothing_is_lost(size, text):
    assert format_amount("memory", size * ONE) == text


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("a", "a"),
        ("!a", "b c -"),
        ("in(a,b)", "a b"),
        ("!in(a, b)", "c -"),
        ("exists()", "a b c"),
        ("!exists()", "-"),
    ],
)
def test_selectors(text, matches):
    (wanted,) = parse_selector({"example.com/zone": text})
    nodes = {value: {"example.com/zone": value} for value in "abc"} | {"-": {}}
    assert [name for name, labels in nodes.items() if wanted.matches(labels)] == matches.split()


@pytest.mark.parametrize(
    "selector",
    [{"z": "in(a"}, {"z": "in()"}, {"z": "!"}, {"z": "a b"}, {"z": 1}, {"": "a"}, {"a/b/c": "a"}],
)
def test_a_bad_selector_is_refused(selector):
    with pytest.raises(InvalidInput, match="label"):
        parse_selector(selector)


def test_bad_groups_are_refused():
    with pytest.raises(InvalidInput, match="at least one bundle"):
        check_bundles([])
    with pytest.raises(InvalidInput, match="bundle 1 is empty"):
        check_bundles([Shape.parse({"CPU": 1}), Shape.parse({"CPU": 0})])
    with pytest.raises(InvalidInput, match="at most 1,000 different shapes"):
        check_bundles([Shape.parse({"CPU": n}) for n in range(1, 1002)])
    with pytest.raises(InvalidInput, match="unknown strategy 'pack'; choose one of PACK"):
        Strategy.parse("pack")


def test_a_refusal_spells_out_the_escapes_in_a_resources_name():
    with pytest.raises(InvalidInput, match=r"^a\\x1b\[2J cannot be negative"):
        to_amounts({"a\x1b[2J": -1})
