# Your own machines, over ssh. Put in their addresses, your user and your key.
cluster_name: warmfleet

provider:
  type: local
  head_ip: 192.0.2.11
  worker_ips: [192.0.2.12, 192.0.2.13]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

# Run `ray up` from the root of this repository. docs/deployment.md describes ~/.warmfleet.env.
file_mounts:
  ~/warmfleet: .
  ~/.warmfleet.env: ~/.warmfleet.env
  # ~/.warmfleet.keys: ~/.warmfleet.keys  # For `api_key_file`
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands: [bash ~/warmfleet/configs/node.sh install]
head_start_ray_commands: [bash ~/warmfleet/configs/node.sh head]
worker_start_ray_commands: [bash ~/warmfleet/configs/node.sh worker]
