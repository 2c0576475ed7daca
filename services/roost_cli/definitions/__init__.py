"""The commands' names, options and help.

Each imports its code from `roost_cli.commands` only when it is run, so all are quick to start.
"""
