"""The Kubernetes provider, which runs each node as a pod, with Volcano if the manifest asks.

`provider` implements the contract. `pod`, `startup`, `names` and `options` build a pod, and
`volcano` its PodGroup. `watch`, `status` and `pending` follow what becomes of pods. `api` makes the
calls, with the `credentials`.
"""
