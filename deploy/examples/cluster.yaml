# With no provider, nodes are processes on this machine and their resources are logical.
cluster_name: example
max_workers: 6
idle_timeout_minutes: 0.5
head_node_type: head
available_node_types:
  # The head runs no work, so the first task launches the first worker.
  head:
    resources: {CPU: 0}
  cpu:
    resources: {CPU: 4, memory: 16Gi}
    max_workers: 4
    price: 0.19
  gpu:
    resources: {CPU: 4, GPU: 1, memory: 16Gi}
    max_workers: 2
    price: 0.53
