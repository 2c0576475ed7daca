"""Reads KubeRay's manifests and Helm values.

The entry points are `manifests`, `helm` and `legacy_helm`. The first two read the cluster through
`cluster`, which reads its `groups`, their `pods`, `start_params` and `node_resources`, and collects
warnings from `installs`, `versions`, `pod_group` and `unsupported`. `job`, `serve`, `applications`
and `demands` read what a RayJob or RayService runs. `templates` and `volcano` read a finished spec,
for the Kubernetes provider.

A finding is an error when the operator refuses the cluster, or the file is ambiguous. What Roost
can run as written is a warning, even where some part of KubeRay would fail on it.
"""

# The most worker groups in a cluster, deployments in an application, and so on.
MAX_ENTRIES = 1000
