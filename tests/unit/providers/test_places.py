"""The state directory's notes on where a cluster has launched instances."""

import pytest

from roost.state_dir.folder import LOOPBACK, StateDir
from roost_autoscaler.providers.interface import ProviderContext, ProviderError
from roost_autoscaler.providers.places import Places


def places(folder, cluster_id="ours"):
    return Places(ProviderContext(StateDir(folder), cluster_id, LOOPBACK))


def test_a_stop_is_whole_once_it_has_looked_in_every_place(tmp_path):
    for place in ("account 1", "account 2", "account 1"):
        places(tmp_path).note(place)
    with pytest.raises(ProviderError, match=r"in account 1, and this looked in account 3\. Do so"):
        places(tmp_path).check_off("account 3", "Do so")
    with pytest.raises(ProviderError, match="in account 2, and this looked in account 1"):
        places(tmp_path).check_off("account 1", "Do so")
    places(tmp_path).check_off("account 2", "Do so")
    assert list(tmp_path.iterdir()) == []


def test_the_error_names_the_note_to_remove_and_another_clusters_is_no_obstacle(tmp_path):
    places(tmp_path).note("account 1")
    (note,) = tmp_path.iterdir()
    with pytest.raises(ProviderError, match=f"remove {note}$"):
        places(tmp_path).check_off("account 2", "Do so")
    places(tmp_path, "theirs").check_off("account 2", "Do so")
    assert places(tmp_path).noted() == ["account 1"]
