# A whole Roost cluster on one engine. See docs/providers/docker.md.
#
#   docker compose up --detach --wait
#   docker compose exec head roost submit --cpu 1 -- echo hello
#   docker compose exec head roost dashboard --link
#
# Its node types are in deploy/compose/cluster.yaml. Edit that, and run `up` again.
# It has TLS, unless ROOST_USE_TLS=0 is set.
name: roost

x-roost: &roost
  image: ${COMPOSE_PROJECT_NAME}-roost
  # `setup` builds it, and no registry has it.
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: &logging
    driver: local
  # Only `setup` acts on it, but a change must restart them all.
  environment: &tls-switch
    ROOST_USE_TLS: ${ROOST_USE_TLS:-}
  volumes:
    # ROOST_HOME: the token, the certificate, the addresses and the last good cluster file.
    - &home home:/var/lib/roost

# Each listens on every address of its container, and gives others its `hostname`.
x-service: &service
  <<: *roost
  restart: unless-stopped
  depends_on:
    redis: {condition: service_healthy}
  healthcheck: &healthcheck
    test: [CMD, python, -m, roost_cli.containers.health_check, "10001"]
    interval: 5s
    timeout: 10s
    start_period: 60s

x-gcs: &gcs
  <<: *service
  command: roost gcs --host 0.0.0.0 --port 10001

services:
  # Checks the cluster file, copies it to the home, makes the secrets if there are none, and exits.
  setup:
    <<: *roost
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args:
        ROOST_BASE_IMAGE: ${ROOST_BASE_IMAGE:-python:3.11-slim}
    command: >-
      python -m roost_cli.containers.compose /etc/roost/cluster.yaml
      --redis-address redis:6379 --redis-folder /var/lib/roost-redis
    # It is root only to read your file, whatever its mode. Then it becomes the home's owner.
    user: root
    cap_add: [DAC_OVERRIDE, SETGID, SETUID]
    network_mode: none
    volumes:
      - *home
      - ./deploy/compose:/etc/roost:ro,z
      - redis-data:/var/lib/roost-redis

  redis:
    image: ${ROOST_REDIS_IMAGE:-redis:7.4-alpine}
    entrypoint: [redis-server]
    command: password.conf --appendonly yes --appendfsync always --save "" --unixsocket redis.sock
    environment: *tls-switch
    working_dir: /var/lib/roost-redis
    user: "10001:10001"
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: *logging
    restart: unless-stopped
    # Without `nocopy`, the new volume would take its owner from this image.
    volumes: ["redis-data:/var/lib/roost-redis:nocopy"]
    # The official image would leave an unused volume here at each `down`.
    tmpfs: [/data]
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      test:
        - CMD-SHELL
        - >-
          read -r _ word < password.conf &&
          [ "$$(REDISCLI_AUTH=$$word redis-cli -s redis.sock ping)" = PONG ]
      interval: 2s
      timeout: 10s
      start_period: 120s

  # One leads, and the other stands by.
  gcs-1: {<<: *gcs, hostname: gcs-1}
  gcs-2: {<<: *gcs, hostname: gcs-2}

  head:
    <<: *service
    hostname: head
    command: roost raylet --head --cluster /var/lib/roost/cluster.yaml --host 0.0.0.0 --port 10001
    ports:
      - "127.0.0.1:${ROOST_PORT:-10001}:10001"
      # For a RayService's applications.
      - "127.0.0.1:${ROOST_SERVE_PORT:-0}:8000"
    # For objects. It is a cap: only what is stored takes memory.
    shm_size: 8gb
    depends_on:
      gcs-1: {condition: service_started}
      gcs-2: {condition: service_started}

  # A cluster that is resumed keeps its earlier node types until the file is applied.
  apply:
    <<: *roost
    command: roost apply /var/lib/roost/applied/cluster.yaml
    environment: {ROOST_ADDRESS: "head:10001", ROOST_SERVE_HOST: 0.0.0.0}
    depends_on:
      setup: {condition: service_completed_successfully}
      head: {condition: service_healthy}

  # With the process provider, the nodes run in this container.
  autoscaler:
    <<: *service
    hostname: autoscaler
    command: roost autoscaler --host 0.0.0.0 --port 10001
    shm_size: 8gb
    # Its records of those nodes are pids, which mean nothing once the container has stopped.
    tmpfs: ["/var/lib/roost/instances:uid=10001,gid=10001,mode=0700"]
    depends_on:
      apply: {condition: service_completed_successfully}

  dashboard:
    <<: *service
    hostname: dashboard
    command:
      - sh
      - -c
      - >-
        scheme=http; [ ! -e "$$ROOST_HOME/tls-cert" ] || scheme=https;
        exec roost dashboard --host 0.0.0.0 --port 8265
        --url $$scheme://127.0.0.1:${ROOST_DASHBOARD_PORT:-8265}
    ports: ["127.0.0.1:${ROOST_DASHBOARD_PORT:-8265}:8265"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -m, roost_dashboard.health_check, "8265"]
    # It needs none of them. This makes `up --detach` return only once work can run.
    depends_on:
      autoscaler: {condition: service_healthy}

volumes:
  home:
  redis-data:
