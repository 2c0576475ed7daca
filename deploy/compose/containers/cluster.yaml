# The nodes of docker-compose.containers.yml: containers, each limited to its type's resources.
# After an edit, run `docker compose up --detach` again.
cluster_name: compose
provider: {type: docker}
max_workers: 4
idle_timeout_minutes: 1
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
  small:
    resources: {CPU: 1, memory: 1Gi}
    max_workers: 4
  large:
    resources: {CPU: 2, memory: 4Gi}
    max_workers: 2
