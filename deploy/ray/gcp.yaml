# From the repository's root, with google-api-python-client and your credentials: ray up -y deploy/ray/gcp.yaml
# One machine with eight H100s; raise the three worker counts for more. deploy/serve.yaml names the model.
cluster_name: moray
max_workers: 0
provider:
  type: gcp
  project_id: PROJECT
  region: us-central1
  availability_zone: us-central1-a
auth:
  ssh_user: ubuntu
head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &machine
      machineType: a3-highgpu-8g
      scheduling: {onHostMaintenance: TERMINATE}
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 300
            diskType: pd-balanced
            # It has the driver for CUDA 13, and ubuntu.sh adds the toolkit.
            sourceImage: projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2404-amd64-with-nvidia-580
  worker:
    min_workers: 0
    max_workers: 0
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
  - bash ~/moray/deploy/ray/install.sh google-api-python-client cryptography
head_setup_commands: []
head_start_ray_commands:
  - bash ~/moray/deploy/ray/start.sh --head --port=6379 --node-ip-address=$MORAY_NODE_ADDRESS --autoscaling-config=~/ray_bootstrap_config.yaml
  - python ~/moray/deploy/ray/launch.py
worker_start_ray_commands:
  - bash ~/moray/deploy/ray/start.sh --address=$RAY_HEAD_IP:6379 --node-ip-address=$MORAY_NODE_ADDRESS
