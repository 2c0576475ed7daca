cluster_name: leftover
max_workers: 4
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
  gpu:
    resources: {CPU: 4, GPU: 3}
    min_workers: 0
    max_workers: 4
