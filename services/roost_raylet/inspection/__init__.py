"""Looks at this node's processes from outside, and changes nothing in them.

`use_meter` measures their CPU and memory, `gpu_shares` divides each GPU's use among the leases, and
`use_reports` puts the figures in the node's reports.
"""
