"""What the EC2 and Compute Engine providers share.

`boot_script` builds the script that turns a machine into a node, from `boot.sh` and `container`.
`calls` makes blocking calls to a cloud, `errors` says how one failed, and `capacity` orders the
places to launch in. Here an instance is Roost's, and a machine is what the cloud calls an instance.
"""
