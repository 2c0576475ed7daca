"""Keeps what the cluster stores within Redis' `maxmemory`.

`budgets` decides how much each kind of data may take, and the leader's `keeper` acts on that.
"""
