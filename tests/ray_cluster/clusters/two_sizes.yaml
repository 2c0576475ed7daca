cluster_name: two-sizes
max_workers: 4
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
  small:
    resources: {CPU: 1, GPU: 2}
    max_workers: 2
  large:
    resources: {CPU: 1, GPU: 4}
    max_workers: 2
