# Workers on EC2, for a head that runs in the same VPC. See docs/providers/ec2.md.
# Put in your own image, subnets and security group, and then, on the head:
#
#   roost up deploy/examples/aws.yaml --host HEAD_PRIVATE_IP
cluster_name: example
max_workers: 6
idle_timeout_minutes: 5
provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu  # Runs the set-up commands and the raylet. Roost itself uses no ssh.

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
  spot:
    price: 0.08  # For an hour. The cheapest type that fits is tried first.
    max_workers: 4
    node_config:
      <<: &everywhere
        # Its Python must be the head's minor version: Ubuntu 24.04 has 3.12.
        ImageId: ami-00000000000000000
        SubnetIds: [subnet-0000000000000000a, subnet-0000000000000000b]
        SecurityGroupIds: [sg-00000000000000000]
      InstanceType: m5.xlarge
      InstanceMarketOptions: {MarketType: spot}
  on-demand:
    price: 0.19
    max_workers: 4
    node_config:
      <<: *everywhere
      InstanceType: m5.xlarge
  gpu:
    price: 1.01
    max_workers: 2
    node_config:
      <<: *everywhere
      InstanceType: g5.xlarge
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, DeleteOnTermination: true}
