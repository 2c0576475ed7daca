"""An actor that crashes goes on from its checkpoint, and a flaky task is tried again."""

import os
import pathlib
import tempfile

import ray


@ray.remote(max_restarts=2, max_task_retries=-1)
class Trainer:
    def __init__(self, folder):
        self.folder = folder
        self.restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self.steps = int((folder / "steps").read_text()) if self.restarted else 0

    def step(self):
        if self.steps == 3 and not self.restarted:
            os._exit(1)
        self.steps += 1
        (self.folder / "steps").write_text(str(self.steps))
        return self.steps, self.restarted

    @ray.method(max_task_retries=0)
    def finish(self):
        ray.actor.exit_actor()


@ray.remote(max_retries=3, retry_exceptions=[ConnectionError])
def download(log, error):
    with log.open("a") as file:
        file.write("x")
    if len(log.read_text()) < 3:
        raise error
    return "downloaded"


ray.init()
with tempfile.TemporaryDirectory() as name:
    folder = pathlib.Path(name)
    trainer = Trainer.remote(folder)
    print([ray.get(trainer.step.remote()) for _ in range(5)])
    try:
        ray.get(trainer.finish.remote())
    except ray.exceptions.ActorDiedError:
        print("it exited for good")

    print(ray.get(download.remote(folder / "a", ConnectionError())), (folder / "a").read_text())
    try:
        ray.get(download.remote(folder / "b", KeyError()))
    except KeyError:
        print("not retried:", (folder / "b").read_text())
