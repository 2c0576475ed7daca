"""What each command does. `roost_cli.main` imports one of these only when it is run."""
