"""A job ships a folder and its variables, and a task and an actor add to them."""

import os
import pathlib
import tempfile

import ray
from ray.runtime_env import RuntimeEnv


@ray.remote
def settings():
    import project_model

    prompt = pathlib.Path("prompt.txt").read_text()
    return project_model.NAME, prompt, os.environ["STAGE"], os.environ.get("SEED")


@ray.remote(runtime_env=RuntimeEnv(env_vars={"STAGE": "eval", "SEED": "7"}))
class Evaluator:
    def settings_of_a_child(self):
        return ray.get(settings.remote())


with tempfile.TemporaryDirectory() as name:
    folder = pathlib.Path(name)
    (folder / "project_model.py").write_text("NAME = 'tiny'")
    (folder / "prompt.txt").write_text("hello")
    (folder / "big.log").write_text("left out")
    ray.init(runtime_env={"working_dir": name, "excludes": ["*.log"], "env_vars": {"STAGE": "fit"}})

print(ray.get(settings.remote()))
print(ray.get(settings.options(runtime_env={"env_vars": {"SEED": "1"}}).remote()))
print(ray.get(Evaluator.remote().settings_of_a_child.remote()))
print("the log was shipped:", ray.get(ray.remote(lambda: os.path.exists("big.log")).remote()))
