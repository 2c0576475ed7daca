"""Tests that a name is found by any run of its pieces, and by nothing else."""

import pytest

from roost.core.model.names import has_part

NAME = "shop/Cart,Model#import"


@pytest.mark.parametrize("part", [NAME, "shop", "Cart", "Model", "shop/Model", "Cart#import"])
def test_a_run_of_pieces_finds_a_name(part):
    assert has_part(NAME, part)


@pytest.mark.parametrize(
    "part", ["", "Mod", "Cart/Model", "shop/import", "a/shop", f"{NAME}#import"]
)
def test_nothing_else_does(part):
    assert not has_part(NAME, part)
