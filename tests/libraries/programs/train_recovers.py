"""Train: PyTorch over gloo on two nodes, fed by Data, through the loss of one of those nodes."""

import tempfile
import threading
from pathlib import Path

import ray
import ray.data
import ray.train
from cluster import kill_node, roost_json, wait_until
from ray.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

EPOCHS, ROWS = 3, 64
VICTIM = Path("victim").absolute()


def loop():
    import torch

    context, model, first_epoch = ray.train.get_context(), torch.nn.Linear(1, 1), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, first_epoch = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(weights)
    model = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    node_id = ray.get_runtime_context().get_node_id()
    for epoch in range(first_epoch, EPOCHS):
        if epoch == 1 and not checkpoint:
            # The controller must have the first checkpoint before the node goes.
            ray.train.get_all_reported_checkpoints()
            if context.get_world_rank() == 1:
                VICTIM.write_text(node_id)
            threading.Event().wait()
        seen = []
        for batch in ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=4):
            seen += batch["id"].tolist()
            x = (batch["id"] % 4 - 1.5).float().unsqueeze(1)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), 3 * x + 1).backward()
            optimizer.step()
        shares = [None] * context.get_world_size()
        torch.distributed.all_gather_object(shares, (node_id, seen))
        with tempfile.TemporaryDirectory() as folder:
            torch.save((model.module.state_dict(), epoch + 1), Path(folder, "state.pt"))
            ray.train.report(
                {
                    "first_epoch": first_epoch,
                    "shares": shares,
                    "weight": model.module.weight.item(),
                },
                None if context.get_world_rank() else Checkpoint.from_directory(folder),
            )


def kill_victim():
    kill_node(wait_until(lambda: VICTIM.exists() and VICTIM.read_text(), timeout_s=280))


threading.Thread(target=kill_victim, daemon=True).start()
result = TorchTrainer(
    loop,
    torch_config=TorchConfig(backend="gloo"),
    datasets={"train": ray.data.range(ROWS, override_num_blocks=4)},
    scaling_config=ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD"),
    run_config=RunConfig(
        storage_path=str(Path("results").absolute()), failure_config=FailureConfig(max_failures=1)
    ),
).fit()

(node, rows), (other_node, other_rows) = result.metrics["shares"]
assert result.metrics["first_epoch"] == 1
assert len({node, other_node, VICTIM.read_text()}) == 3
assert sorted(rows + other_rows) == list(range(ROWS))
assert abs(result.metrics["weight"] - 3) < 0.01
assert len(result.best_checkpoints) == EPOCHS
wait_until(lambda: all(group["state"] == "REMOVED" for group in roost_json("status")["groups"]))
