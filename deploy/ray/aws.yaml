# From the repository's root, with boto3 and your credentials: ray up -y deploy/ray/aws.yaml
# Two machines with an H100 each. deploy/serve.yaml names the model.
cluster_name: moray
max_workers: 1
provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &machine
      InstanceType: p5.4xlarge
      # The head starts the workers, and the role that Ray gives it cannot read SSM. So look the image up here:
      #   aws ssm get-parameter --region us-east-1 --query Parameter.Value --output text \
      #     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: AMI_ID
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3}
  worker:
    min_workers: 1
    max_workers: 1
    resources: {}
    node_config: *machine

auth_mode: token
file_mounts:
  ~/moray/LICENSE: LICENSE
  ~/moray/README.md: README.md
  ~/moray/pyproject.toml: pyproject.toml
  ~/moray/constraints.txt: constraints.txt
  ~/moray/actors: actors
  ~/moray/csrc: csrc
  ~/moray/kernels: kernels
  ~/moray/src: src
  ~/moray/deploy/ray: deploy/ray
  ~/moray/deploy/serve.yaml: deploy/serve.yaml
rsync_exclude: [__pycache__, "*.egg-info"]

setup_commands:
  - sudo bash ~/moray/deploy/ray/ubuntu.sh
  - bash ~/moray/deploy/ray/install.sh boto3
head_setup_commands: []
head_start_ray_commands:
  - bash ~/moray/deploy/ray/start.sh --head --port=6379 --node-ip-address=$MORAY_NODE_ADDRESS --autoscaling-config=~/ray_bootstrap_config.yaml
  - python ~/moray/deploy/ray/launch.py
worker_start_ray_commands:
  - bash ~/moray/deploy/ray/start.sh --address=$RAY_HEAD_IP:6379 --node-ip-address=$MORAY_NODE_ADDRESS
