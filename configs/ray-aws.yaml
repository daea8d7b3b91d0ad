# GPU machines on AWS. The head has no GPU; Ray adds GPU machines as Serve asks for workers.
cluster_name: warmfleet
max_workers: 8

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m7i.2xlarge
      # Put in your region's "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)".
      # Its driver must be 580 or later.
      ImageId: &image ami-00000000000000000
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
  gpu:
    min_workers: 2
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

# Run `ray up` from the root of this repository. docs/deployment.md describes ~/.warmfleet.env.
file_mounts:
  ~/warmfleet: .
  ~/.warmfleet.env: ~/.warmfleet.env
  # ~/.warmfleet.keys: ~/.warmfleet.keys  # For `api_key_file`
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands: [bash ~/warmfleet/configs/node.sh install]
head_setup_commands: [~/warmfleet-venv/bin/pip install boto3]
head_start_ray_commands: [bash ~/warmfleet/configs/node.sh head]
worker_start_ray_commands: [bash ~/warmfleet/configs/node.sh worker]
