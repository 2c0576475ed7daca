# The cluster that the chart runs unless it is given another: up to four small workers.
# The chart puts its own image in place of `roost` here, and in no other manifest.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: roost
spec:
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        securityContext:
          runAsNonRoot: true
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: head
            image: roost
            resources:
              requests: {cpu: 250m, memory: 1Gi}
              limits: {memory: 1Gi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
  workerGroupSpecs:
    - groupName: cpu
      minReplicas: 0
      maxReplicas: 4
      template:
        spec:
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: worker
              image: roost
              resources:
                limits: {cpu: 1, memory: 1Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
