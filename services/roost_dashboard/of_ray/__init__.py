"""The dashboard of a Ray cluster, which `roost dashboard --ray` serves in place of Roost's.

`poller` reads Ray again and again, `answers` turns each reading into a status and metrics, and
`routes` serves the latest to every viewer. The diagnosis is that of `roost.ray_cluster`.
"""
