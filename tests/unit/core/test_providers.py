"""Tests what the core makes of a provider's settings and words."""

import json
from dataclasses import replace

import pytest

from roost.core.decide import Tick, decide
from roost.core.explain.cause_words import cause_words
from roost.core.model.causes import provider_says
from roost.core.model.spec import ClusterSpec, NodeType
from roost.core.state.cluster import State
from roost.internal.calls_pb2 import Call
from roost.internal.reports_pb2 import AutoscalerReport, Launch, Observation, Proposal, Report

TYPES = NodeType("head"), NodeType("w", {"CPU": 10_000}, min_workers=1, max_workers=1)


def on(provider, **settings):
    config = json.dumps(settings)
    return ClusterSpec("c", "head", TYPES, provider=provider, provider_config_json=config)


def applied(*specs):
    state = State()
    decisions = [decide(state, [Call(apply_spec=spec.to_proto())], 0) for spec in specs]
    return state, [each.message for each in decisions[-1].refusals.values()]


def test_a_providers_settings_follow_the_file():
    state, _ = applied(on("aws", region="a"), new := on("aws", region="a", availability_zone="b"))
    assert state.spec == new


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (on("aws", region="a"), on("aws", region="b"), "region cannot change from 'a' to 'b'"),
        (on("kubernetes"), on("kubernetes", namespace="x"), "namespace cannot change"),
        (on("docker"), on("process"), "provider cannot change from 'docker' to 'process'"),
    ],
)
def test_a_change_that_would_lose_the_instances_is_refused(old, new, words):
    state, [refusal] = applied(old, new)
    assert words in refusal
    assert state.spec == old


def test_what_holds_up_a_launch_is_logged_once_and_outlives_it():
    state, _ = applied(replace(on("kubernetes"), launch_timeout_ms=500))

    def report(**parts):
        return decide(state, [Report(autoscaler=AutoscalerReport(**parts))], 1).events

    report(proposal=Proposal(sequence=state.sequence, launches=[Launch(node_type="w", hosts=[{}])]))
    delay = [Observation(instance_id="w-1", delayed=provider_says("0/3 nodes are available"))]
    assert [len(report(observations=delay)) for _ in range(2)] == [1, 0]
    decide(state, [Tick()], 1000)
    assert cause_words(state.back_offs["w"].cause).endswith(": 0/3 nodes are available")
