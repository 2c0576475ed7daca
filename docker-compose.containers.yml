# Makes each node a container of its own, with limits. See docs/providers/docker.md.
#
#   export COMPOSE_FILE=docker-compose.yml:docker-compose.containers.yml
#   docker compose up --detach --wait
#
# WHAT THIS GRANTS. It mounts the engine's socket into `autoscaler` and `reaper`. Whoever can use
# that socket can start a privileged container with the host's files in it, and so is root on the
# host. A read-only mount or another user would not change that, so these two run as root, which
# can open the socket whatever its group. Jobs run in neither, and nodes do not get the socket.
# But the token allows `roost apply`, which chooses the nodes' images and mounts: with this file,
# guard the token as you would the host's root password, and run only jobs that you trust as much.

# Roost with Docker's library.
x-image: &image ${COMPOSE_PROJECT_NAME}-roost-docker

x-socket: &socket
  image: *image
  user: root
  cap_drop: [ALL]
  # To read the home, which is another user's.
  cap_add: [DAC_OVERRIDE]
  environment:
    # What a node runs and joins, unless the cluster file says otherwise.
    ROOST_DOCKER_IMAGE: *image
    ROOST_DOCKER_NETWORK: ${COMPOSE_PROJECT_NAME}_default
  volumes:
    - home:/var/lib/roost
    - ${ROOST_DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock

services:
  setup:
    image: *image
    build:
      args: {ROOST_EXTRAS: docker}
    volumes: ["./deploy/compose/containers:/etc/roost:ro,z"]
  gcs-1: {image: *image}
  gcs-2: {image: *image}
  head: {image: *image}
  apply: {image: *image}
  dashboard: {image: *image}

  autoscaler:
    <<: *socket
    depends_on:
      reaper: {condition: service_started}

  # Compose knows nothing of the nodes. It stops this after the autoscaler, and this removes them.
  reaper:
    <<: *socket
    pull_policy: never
    init: true
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    network_mode: none
    command: [sh, -c, "trap 'exec roost autoscaler --stop-instances' TERM; sleep infinity & wait"]
    stop_grace_period: 60s
    depends_on:
      setup: {condition: service_completed_successfully}
