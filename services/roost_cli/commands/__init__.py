"""What each command does. `roost_cli.definitions` imports one of these only when it is run."""
