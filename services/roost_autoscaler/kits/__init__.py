"""Supplies launched nodes with Roost, its dependencies and the cluster's secrets.

`server` answers their bootstrap (`roost.kit`), `tickets` decides who gets the secrets, `contents`
chooses what a node's kit has, and `archives` packs it. `listener` opens the port.
"""
