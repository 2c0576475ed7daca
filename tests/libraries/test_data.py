"""Ray Data."""

from tests.libraries.running import FROM_ZERO


def from_zero(workers, cpus, **resources):
    node_types = {
        "head": {"resources": {"CPU": 0, **resources}},
        "cpu": {"resources": {"CPU": cpus, **resources}, "max_workers": workers},
    }
    return FROM_ZERO | {"available_node_types": node_types}


SMALL_STORES = from_zero(workers=2, cpus=2, object_store_memory=60 * 10**6)
ONE_WORKER = from_zero(workers=1, cpus=3)


def test_operators_run_across_nodes_within_the_limits_of_their_stores(runner):
    output = runner.program("data_operators.py", cluster=SMALL_STORES)
    assert "counting" in output
    assert "__ray_tqdm_magic_token__" not in output


def test_a_pipeline_survives_the_loss_of_its_only_node_and_feeds_train(runner):
    runner.program("data_recovers.py", cluster=ONE_WORKER)
