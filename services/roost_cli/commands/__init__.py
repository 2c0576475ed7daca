"""Does the work of each command. `roost_cli.definitions` imports a module here when it is run.

A function that returns an int returns the command's exit status.
"""
