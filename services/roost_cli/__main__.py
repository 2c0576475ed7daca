"""Runs the `roost` command as `python -m roost_cli`."""

from roost_cli.main import main

main()
