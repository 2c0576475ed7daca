"""The worker process, which runs tasks or is one actor.

`main` takes the raylet's messages, and has `executor` run each call, through `async_actor` for an
actor with async methods. `generator_runner` and `task_errors` make the results of generators and of
errors. `hosted_actor` has an actor's instance, `exits` ends the process, and `output` writes to its
streams. `postponed` sets an actor's calls aside while their inputs are made again. `setup_hook`
runs a runtime environment's hook before any of that.
"""
