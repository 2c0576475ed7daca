cluster_name: uneven
max_workers: 1
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 2, GPU: 1}
  worker:
    resources: {CPU: 4, GPU: 1}
    min_workers: 1
    max_workers: 1
