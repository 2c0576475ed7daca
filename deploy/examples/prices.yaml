# The price of one node for an hour, by node type or by instance type.
headgroup: 0.10
cpu: 0.38
gpu: 1.50
