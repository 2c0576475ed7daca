# The nodes of docker-compose.yml: processes in the autoscaler's container, with logical resources.
# After an edit, run `docker compose up --detach` again.
cluster_name: compose
max_workers: 6
idle_timeout_minutes: 1
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
  cpu:
    resources: {CPU: 4, memory: 8Gi}
    max_workers: 4
  gpu:
    resources: {CPU: 4, GPU: 1, memory: 8Gi}
    max_workers: 2
