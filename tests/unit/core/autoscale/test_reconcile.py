"""Tests that the autoscaler has a step for whatever the provider says of an instance."""

from itertools import product

from roost.core.autoscale.reconcile import STEPS, Presence
from roost.core.model.states import InstanceState


def test_every_pair_of_state_and_presence_has_a_step():
    assert set(STEPS) == set(product(InstanceState, Presence))
