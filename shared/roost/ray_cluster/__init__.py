"""Internal: reads a running Ray cluster, and gives its waiting work Roost's reasons.

`access` and `connection` reach Ray, and `reading` collects its replies. `model` and `waiting` turn
a reading into events, which the fold applies to a new `State`, with help from `requests`,
`node_types` and `occupancy`. `diagnosis` runs Roost's scheduler on that state, and returns
`findings`, with the words of `misses`. `tracker` follows a series of readings, and `view` shows
them as a status. `roost why --ray` and `roost dashboard --ray` use it, and it never imports Ray.
"""
