# Workers on Compute Engine, for a head that runs in the same VPC. See docs/providers/gce.md.
# Put in your own project, and then, on the head:
#
#   roost up deploy/examples/gcp.yaml --host HEAD_PRIVATE_IP
cluster_name: example
max_workers: 6
provider:
  type: gcp
  project_id: my-project
  region: us-west1
  availability_zone: us-west1-a,us-west1-b

head_node_type: ray_head_default
available_node_types:
  ray_head_default:
    resources: {CPU: 0}
  spot:
    price: 0.05  # For an hour. The cheapest type that fits is tried first.
    max_workers: 4
    node_config:
      machineType: n2-standard-4
      scheduling: {provisioningModel: SPOT}
      disks:
        - boot: true
          initializeParams:
            diskSizeGb: 50
            # Its Python is 3.11. The head's must be the same minor version.
            sourceImage: projects/debian-cloud/global/images/family/debian-12
  gpu:
    price: 0.54
    max_workers: 2
    node_config:
      machineType: n1-standard-4
      guestAccelerators: [{acceleratorType: nvidia-tesla-t4, acceleratorCount: 1}]
      disks:
        - boot: true
          initializeParams:
            diskSizeGb: 200
            sourceImage: global/images/my-image-with-the-nvidia-driver
