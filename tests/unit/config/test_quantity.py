from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roost.config.quantity import parse_quantity
from roost.core.errors import InvalidInput


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("64Gi", 64 * 2**30),
        ("1.5Gi", 1536 * 2**20),
        ("1Ki", 1024),
        ("1k", 1000),
        ("2G", 2 * 10**9),
        ("500m", Decimal("0.5")),
        ("3u", Decimal("0.000003")),
        ("3n", Decimal("0.000000003")),
        (".5", Decimal("0.5")),
        ("+5.", 5),
        ("1e3", 1000),
        ("1E3", 1000),
        ("1E", 10**18),
        ("1Ei", 2**60),
    ],
)
def test_reads(text, value):
    assert parse_quantity(text, "memory") == value


@pytest.mark.parametrize(
    "text", ["", "1K", "1ki", "1GB", "1 Gi", "1e3Mi", "Gi", "nan", "1e99999", "1\n", "\u0661"]
)
def test_refuses(text):
    with pytest.raises(InvalidInput, match=r"memory is .* not a quantity"):
        parse_quantity(text, "memory")


@pytest.mark.parametrize(
    ("text", "advice"),
    [("8GB", "8Gi for powers of 1024, or 8G for"), ("8 GiB", "write 8Gi$"), ("1K", "or 1k for")],
)
def test_a_near_miss_gets_the_right_spelling(text, advice):
    with pytest.raises(InvalidInput, match=advice):
        parse_quantity(text, "memory")


@given(st.text("0123456789.+-eEkKMGimn B_", max_size=12) | st.text(max_size=200))
def test_any_text_gives_a_finite_number_or_a_refusal(text):
    try:
        assert parse_quantity(text, "memory").is_finite()
    except InvalidInput as error:
        assert "memory" in str(error)
