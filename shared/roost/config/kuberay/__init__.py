"""KubeRay manifests and Helm values.

A finding is an error when the operator refuses the cluster, or the file has no one meaning. What
Roost can run as written is a warning, even where some part of KubeRay would trip over it.
"""

# Of worker groups in a cluster, deployments in an application, and so on.
MAX_ENTRIES = 1000
