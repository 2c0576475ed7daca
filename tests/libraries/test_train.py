"""Train, RLlib and `util.collective`."""


def test_training_is_fed_by_data_and_resumes_after_the_loss_of_a_node(runner):
    runner.program("train_recovers.py")


def test_a_worker_group_in_a_trial_says_why_it_waits_and_then_gets_its_gpus(runner):
    runner.program("train_gpus_in_tune.py")


def test_rllib_goes_on_after_the_loss_of_a_node(runner):
    runner.program("rllib_recovers.py")


def test_a_collective_group_spans_nodes_and_fails_with_one(runner):
    runner.program("collective.py")
