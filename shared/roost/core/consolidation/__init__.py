"""Consolidation: empties nodes whose work would cost less on other nodes.

A *move* empties some nodes, after launching any replacements. In the autoscaler, `search` proposes
moves. In the GCS, `moves` checks them, drains their nodes, and calls them off if their premise
goes. Both ask `survey`, which gives the reasons in `stays` for a node that must stay. `work` says
what may be moved, and `rehearsal` asks the what-if where it would go. `estimate` says what more
could be saved.

Every move lowers the cluster's cost, and its nodes are opened again as soon as any work would have
to wait for them. So moves cannot undo each other, and cause no launch but their own.
"""
