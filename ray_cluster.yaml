# A CPU head and up to 64 spot GPU workers on AWS. docs/clusters.md has the steps; deploy cluster/aws.yaml first.
cluster_name: revise-vqatd
max_workers: 64
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  security_group:
    GroupName: revise-vqatd  # From cluster/aws.yaml. Without it, Ray would make one with SSH open to everyone.

auth:
  ssh_user: ubuntu

docker:
  container_name: ray
  head_image: rayproject/ray:2.61.0-py314-cpu
  worker_image: rayproject/ray:2.61.0-py314-gpu
  run_options: [--ulimit nofile=65536:65536, --env RAY_AUTH_MODE=token, --env RAY_USAGE_STATS_ENABLED=0]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 4}  # The rest is for the driver, which holds the table of questions.
    node_config:
      InstanceType: r6i.2xlarge
      IamInstanceProfile: {Name: revise-vqatd-head}
      MetadataOptions: &metadata {HttpTokens: required}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}
  gpu:
    min_workers: 0
    max_workers: 64
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: revise-vqatd-worker}
      MetadataOptions: *metadata
      BlockDeviceMappings: *disk

file_mounts:
  ~/revise-vqatd: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: ["**/.git"]
rsync_filter: [.gitignore]

setup_commands:
  - pip install --constraint ~/revise-vqatd/constraints.txt ~/revise-vqatd
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
