"""Decides whether a shape or a group fits into free resources, and on which devices.

`resources` has the fit function, for one shape on one node. `group_search` places a whole group
with it. `index` finds which of many nodes and shapes are worth trying. `ranking` orders nodes
with devices, by the `worth` that they have for the `usual_shapes`. None knows the cluster's state.
"""
