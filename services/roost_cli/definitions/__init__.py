"""Declares the commands to Typer: their names, options and help.

A function's docstring here is its command's --help. Each imports its code from `roost_cli.commands`
only when it is run, so that all are quick to start.
"""
