"""Turns an answer into what one command shows: a page for people, and often its JSON too.

Nothing here talks to a cluster or prints. The commands do that, with `roost_cli.output`.
"""
