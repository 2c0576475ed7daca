# roost check raycluster.yaml
# roost plan raycluster.yaml workload.yaml --prices prices.yaml
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: example
spec:
  rayVersion: 2.60.0
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: ray
            image: rayproject/ray:2.60.0-py311
            resources:
              limits: {cpu: 2, memory: 8Gi}
  workerGroupSpecs:
    - groupName: cpu
      # Misspelt on purpose, for `check` to find.
      minReplica: 1
      maxReplicas: 10
      template:
        spec:
          containers:
            - name: ray
              image: rayproject/ray:2.60.0-py311
              resources:
                limits: {cpu: 8, memory: 32Gi}
    - groupName: gpu
      maxReplicas: 4
      template:
        spec:
          containers:
            - name: ray
              image: rayproject/ray:2.60.0-py311-gpu
              resources:
                limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 2}
