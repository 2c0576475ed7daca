"""Tests that `fit` counts devices one by one, and that its shortcuts agree with plain fitting."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roost.core.fit.resources import (
    Allocation,
    FreeResources,
    Share,
    Shortfall,
    check_fits_group,
    copies,
    fill,
    fit,
)
from roost.core.model.errors import InvalidInput, InvariantError
from roost.core.model.quantities import ONE
from roost.core.model.shapes import Shape


def gpus(amount):
    return Shape.parse({"GPU": amount})


def taken(free, *amounts):
    for amount in amounts:
        free.take(fit(free, gpus(amount)))
    return free


def test_leftovers_on_separate_devices_do_not_add_up():
    free = taken(FreeResources.of({"GPU": 2 * ONE}, {}), 0.6, 0.6)
    assert fit(free, gpus(0.6)).shortfalls == (Shortfall("GPU", 6000, 4000),)
    assert copies(free, gpus(0.4)) == 2


def test_shares_pack_tightly_and_leave_whole_devices_free():
    free = taken(FreeResources.of({"GPU": 3 * ONE}, {}), 0.5, 0.25)
    assert fit(free, gpus(2)).shares == (Share("GPU", 1, ONE), Share("GPU", 2, ONE))
    assert fit(free, gpus(3)).shortfalls == (Shortfall("GPU", 3 * ONE, 2 * ONE),)


def test_a_bundle_offers_only_the_devices_allocated_to_it():
    node = taken(FreeResources.of({"GPU": 2 * ONE}, {}), 0.7)
    bundle = FreeResources.within(fit(node, gpus(0.5)), {})
    assert fit(bundle, gpus(0.2)).shares == (Share("GPU", 1, 2000),)
    assert not copies(bundle, gpus(0.6))


def test_no_cpu_is_granted_during_an_overdraft():
    free = FreeResources.of({"CPU": ONE, "disk": ONE}, {})
    free.lend("CPU", -2 * ONE)
    assert not copies(free, Shape.parse({"CPU": 0.1}))
    assert copies(free, Shape.parse({"disk": 1})) == 1


def test_taking_what_is_not_there_is_a_bug():
    free = FreeResources.of({"GPU": 2 * ONE}, {})
    allocation = fit(free, gpus(1))
    free.take(allocation)
    with pytest.raises(InvariantError, match="allocated twice"):
        free.take(allocation)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([0.1, 0.3, 0.6, 1]), max_size=3),
    st.sampled_from([0.1, 0.25, 0.4, 0.7, 1, 2]),
    st.integers(1, 40),
)
def test_counting_and_filling_agree_with_fitting_one_by_one(before, amount, count):
    free = taken(FreeResources.of({"GPU": 5 * ONE, "CPU": 9 * ONE}, {}), *before)
    shape, one_by_one, fitted = Shape.parse({"GPU": amount, "CPU": 0.3}), free.copy(), 0
    while fitted < count and isinstance(allocation := fit(one_by_one, shape), Allocation):
        one_by_one.take(allocation)
        fitted += 1
    assert min(copies(free, shape), count) == fitted
    fill(free, shape, fitted)
    assert free == one_by_one


@pytest.mark.parametrize(
    ("needs", "index", "message"),
    [
        ({"GPU": 1}, 0, r"can never fit bundle 0 of its group, which has \{CPU: 1\}"),
        ({"CPU": 1, "GPU": 0.5}, -1, "can never fit any bundle"),
        ({"CPU": 1}, 2, "bundle index 2 is out of range"),
        ({"CPU": 1}, -2, "bundle index -2 is out of range"),
    ],
)
def test_a_request_that_no_named_bundle_can_hold_is_refused(needs, index, message):
    with pytest.raises(InvalidInput, match=message):
        check_fits_group(Shape.parse(needs), [Shape.parse({"CPU": 1}), gpus(0.5)], index)
