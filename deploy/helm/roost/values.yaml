# The text of a KubeRay manifest: --set-file cluster=raycluster.yaml. Empty means files/cluster.yaml.
cluster: ""
# The name of one cluster, if the manifest has several.
pick: ""
# The text of a prices file: --set-file prices=prices.yaml.
prices: ""
# The text of a queues file: --set-file queues=queues.yaml.
queues: ""

# The services' image, built from deploy/Dockerfile with ROOST_EXTRAS=kubernetes. The head and the
# workers keep the manifest's images.
image:
  repository: roost
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# A Secret of your own, in place of a generated one. Argo CD and `helm template` need it.
# Its keys are token and redis-password (or redis-url), and with TLS ca.pem, cert.pem and key.pem.
existingSecret: ""
# Labels the workers and prefixes the Redis keys. If empty, it is made from the release's name and
# namespace. It cannot change once installed.
clusterId: ""
logLevel: info

tls:
  # Encrypts gRPC, the dashboard and the chart's Redis. If null, a new release has TLS, and an
  # upgrade keeps what the release has. Argo CD and `helm template` always count as new.
  enabled: null
  # What the certificate is valid for.
  name: roost

volcano:
  # The head then waits with the workers until the whole gang fits.
  headJoinsGang: false

rbac:
  create: true

# The head's resources, volumes and placement come from the manifest.
head:
  port: 6380
  service:
    type: ClusterIP
    annotations: {}

gcs:
  # One leads, and the rest stand by.
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  env: []

autoscaler:
  # One of your own, in place of the chart's.
  serviceAccount: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  env: []

dashboard:
  enabled: true
  port: 8265
  # Where browsers reach it, such as the URL of your Ingress. If empty, that is by port-forward.
  url: ""
  # More names for it to answer to, beside the URL's and its Service's.
  allowHosts: []
  service:
    annotations: {}
  resources:
    requests: {cpu: 50m, memory: 128Mi}

redis:
  # If false, the key redis-url of existingSecret names a Redis of your own.
  enabled: true
  image: redis:7.4-alpine
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  persistence:
    size: 8Gi
    # The cluster's default class if empty.
    storageClass: ""
    # A PersistentVolumeClaim of your own, which outlives the release.
    existingClaim: ""
  # Lets only this cluster's pods reach Redis.
  networkPolicy:
    enabled: true
    # More peers, such as {ipBlock: {cidr: 10.0.0.0/16}} for raylets that you join by hand.
    from: []

# For the short steps: checking and applying the manifest, and waiting for Redis.
steps:
  resources:
    requests: {cpu: 100m, memory: 128Mi}

# These hold for every pod of the chart. On the head, the manifest's own come first.
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
# A head whose image is not the services' gets neither of these two, and so keeps its own user.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
