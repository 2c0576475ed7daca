# roost up --local rayservice.yaml
# roost serve status
# curl 'http://127.0.0.1:8000/greet?name=Ada'
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: greeter
spec:
  serveConfigV2: |
    http_options: {port: 8000}
    applications:
      - name: greeter
        import_path: greeter:app
        route_prefix: /greet
        runtime_env:
          # A local path starts at this file's folder. KubeRay itself needs the URL of a zip file.
          working_dir: greeter
        deployments:
          - name: Greeter
            num_replicas: 2
            ray_actor_options: {num_cpus: 1}
            user_config: {greeting: Hello}
  rayClusterConfig:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray
              image: rayproject/ray:2.60.0-py311
              resources:
                limits: {cpu: 1, memory: 2Gi}
    workerGroupSpecs:
      - groupName: cpu
        maxReplicas: 3
        template:
          spec:
            containers:
              - name: ray
                image: rayproject/ray:2.60.0-py311
                resources:
                  limits: {cpu: 2, memory: 4Gi}
