"""Tests the parsing of Kubernetes quantities and label selectors."""

from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roost.config.quantity import parse_quantity
from roost.core.model.errors import InvalidInput
from roost.core.model.labels import parse_selector

FUZZ = settings(derandomize=True, database=None, deadline=None, max_examples=300)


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


@FUZZ
@given(st.text("0123456789.+-eEkKMGimn B_", max_size=12) | st.text(max_size=200))
def test_any_text_gives_a_finite_number_or_a_refusal(text):
    try:
        assert parse_quantity(text, "memory").is_finite()
    except InvalidInput as error:
        assert "memory" in str(error)


@FUZZ
@given(st.integers(0, 10**9), st.integers(0, 3), st.integers(1, 6), st.booleans())
def test_a_suffix_multiplies_exactly(digits, places, power, binary):
    number = Decimal(digits).scaleb(-places)
    suffix = "KMGTPE"[power - 1] + "i" if binary else "kMGTPE"[power - 1]
    exact = Fraction(number) * (1024 if binary else 1000) ** power
    assert Fraction(parse_quantity(f"{number:f}{suffix}", "memory")) == exact


LABEL_VALUES = st.from_regex(r"[a-b0-1]([a-b._-]{0,2}[a-b])?", fullmatch=True)


@FUZZ
@given(st.sets(LABEL_VALUES, min_size=1), st.booleans(), st.none() | LABEL_VALUES)
def test_a_selector_matches_just_what_it_lists(values, negated, label):
    (wanted,) = parse_selector({"zone": "!" * negated + f"in({', '.join(sorted(values))})"})
    assert wanted.matches({} if label is None else {"zone": label}) == (
        (label in values) != negated
    )


@FUZZ
@given(
    st.just("zone") | st.text("az./-_ \n", max_size=6),
    st.lists(st.sampled_from(["!", "in(", ")", ",", " ", "a", "b-", "\n"])).map("".join)
    | st.text(),
)
def test_any_selector_is_refused_or_survives_being_written_again(key, text):
    try:
        (wanted,) = parse_selector({key: text})
    except InvalidInput as error:
        assert "label" in str(error)
    else:
        assert parse_selector({key: wanted.text}) == (wanted,)
