"""Looks at this node's processes to see what they use and where they are, and changes none.

`use_meter` measures their CPU and memory, `gpu_shares` divides each GPU's use among the leases, and
`use_reports` puts the figures in the node's reports. `stacks` gathers their Python stacks, with
`outside_stacks` for those that cannot say.
"""
