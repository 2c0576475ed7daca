cluster_name: mixed
max_workers: 3
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
  tpu:
    resources: {CPU: 2, tpu_v4: 1}
    min_workers: 1
    max_workers: 1
