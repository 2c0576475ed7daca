"""Tests that options are checked where they are given."""

import re
from importlib import import_module
from pathlib import Path

import pytest

from roost import serve
from roost.ray_compat.public_modules import SERVE_MODULES
from roost.serve._deploying.settings import DeploymentSettings
from roost.serve.config import AutoscalingConfig
from roost.serve.exceptions import RayServeException


@serve.deployment(num_replicas=2, user_config={"k": 1})
class Model:
    pass


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"num_replica": 2}, TypeError, "did you mean num_replicas"),
        ({"num_replicas": -1}, ValueError, "num_replicas is -1"),
        ({"num_replicas": "2"}, TypeError, "num_replicas must be an int"),
        ({"num_replicas": 2, "autoscaling_config": {}}, ValueError, "use 'auto'"),
        ({"autoscaling_config": {"min_replicas": 2}}, ValueError, r"max_replicas \(1\) is below"),
        ({"autoscaling_config": {"policy": "mine"}}, NotImplementedError, "policy"),
        ({"autoscaling_config": {"upscale_delay_s": float("nan")}}, ValueError, "upscale_delay_s"),
        ({"max_surge_percent": 1}, NotImplementedError, "max_surge_percent"),
        ({"max_ongoing_requests": 0}, ValueError, "max_ongoing_requests is 0"),
        ({"max_queued_requests": 0}, ValueError, "max_queued_requests is 0"),
        ({"ray_actor_options": {"max_restarts": 1}}, ValueError, "max_restarts"),
        ({"ray_actor_options": {"num_gpus": 1.5}}, ValueError, "GPU"),
        ({"placement_group_bundles": [{"GPU": 1}]}, ValueError, "bundle"),
        ({"placement_group_strategy": "PACK"}, ValueError, "needs placement_group_bundles"),
        ({"user_config": {1, 2}}, ValueError, "user_config must be JSON"),
        ({"name": "a#b"}, ValueError, "cannot be the name of a deployment"),
    ],
)
def test_a_bad_option_is_named(options, error, text):
    with pytest.raises(error, match=text):
        Model.options(**options)


def test_options_make_a_copy_and_keep_the_rest():
    other = Model.options(name="Other", num_replicas=3)
    assert (other.name, other.num_replicas, other.user_config) == ("Other", 3, {"k": 1})
    assert (Model.name, Model.num_replicas, Model.max_ongoing_requests) == ("Model", 2, 5)


def test_auto_has_its_own_defaults_and_a_number_turns_it_off():
    auto = Model.options(num_replicas="auto", autoscaling_config=AutoscalingConfig(min_replicas=0))
    assert auto._settings.autoscaling_config == AutoscalingConfig(min_replicas=0, max_replicas=100)
    assert auto.options(num_replicas=4)._settings.autoscaling_config is None


def test_misuse_says_what_to_write():
    with pytest.raises(TypeError, match=r"use Model\.bind\(\)"):
        serve.run(Model)
    with pytest.raises(NotImplementedError, match="logging_config"):
        serve.run(Model.bind(), logging_config={"log_level": "INFO"})
    with pytest.raises(AttributeError, match=r"does not support ray\.serve\.grpc_util"):
        _ = serve.grpc_util
    with pytest.raises(RayServeException, match="only inside a replica"):
        serve.get_replica_context()


def test_the_manual_has_every_public_name():
    pages = (Path(__file__).parents[2] / "docs").glob("*/serve.md")
    words = {word for page in pages for word in re.findall(r"\w+", page.read_text())}
    assert {name for each in SERVE_MODULES for name in import_module(each).__all__} <= words


@pytest.mark.parametrize(
    "other",
    [
        {"max_replicas_per_node": 1},
        {"ray_actor_options": {"fallback_strategy": [{"label_selector": {}}]}},
    ],
)
def test_what_cannot_go_with_bundles_is_refused(other):
    with pytest.raises(ValueError, match="cannot go with placement_group_bundles"):
        DeploymentSettings().updated({"placement_group_bundles": [{"CPU": 1}]} | other)
