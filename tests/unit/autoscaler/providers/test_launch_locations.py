"""Tests the record, in the state directory, of where a cluster has launched instances."""

import pytest

from roost.state_dir.folder import LOOPBACK, StateDir
from roost_autoscaler.providers.interface import ProviderContext, ProviderError
from roost_autoscaler.providers.launch_locations import LaunchLocations


def locations(folder, cluster_id="ours"):
    return LaunchLocations(ProviderContext(StateDir(folder), cluster_id, LOOPBACK))


def test_a_stop_is_whole_once_it_has_looked_in_every_place(tmp_path):
    for location in ("account 1", "account 2", "account 1"):
        locations(tmp_path).record(location)
    with pytest.raises(ProviderError, match=r"in account 1, and this looked in account 3\. Do so"):
        locations(tmp_path).clear("account 3", "Do so")
    with pytest.raises(ProviderError, match="in account 2, and this looked in account 1"):
        locations(tmp_path).clear("account 1", "Do so")
    locations(tmp_path).clear("account 2", "Do so")
    assert list(tmp_path.iterdir()) == []


def test_the_error_names_the_note_to_remove_and_another_clusters_is_no_obstacle(tmp_path):
    locations(tmp_path).record("account 1")
    (record,) = tmp_path.iterdir()
    with pytest.raises(ProviderError, match=f"remove {record}$"):
        locations(tmp_path).clear("account 2", "Do so")
    locations(tmp_path, "theirs").clear("account 2", "Do so")
    assert locations(tmp_path).recorded() == ["account 1"]
