"""The worker process, which runs tasks or is an actor."""
