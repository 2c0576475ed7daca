cluster_name: fractional
max_workers: 1
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
  gpu:
    resources: {CPU: 2, GPU: 2}
    min_workers: 1
    max_workers: 1
