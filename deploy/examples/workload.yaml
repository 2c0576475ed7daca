# roost plan raycluster.yaml workload.yaml
tasks:
  - {name: infer, resources: {CPU: 1, GPU: 0.25}, count: 8}
  - {name: prepare, resources: {CPU: 2, memory: 6Gi}, count: 16}
  # No node type has four GPUs, and `plan` says so.
  - {name: finetune, resources: {CPU: 4, GPU: 4}}
groups:
  - name: train
    strategy: STRICT_SPREAD
    bundles: [{CPU: 4, GPU: 1}, {CPU: 4, GPU: 1}]
