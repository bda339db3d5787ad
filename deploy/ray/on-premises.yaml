# From the repository's root: ray up -y deploy/ray/on-premises.yaml
# Each host needs key login, rsync, and what docs/deploy.md lists under "Supported versions".
# On Ubuntu 24.04, ubuntu.sh installs all of that but the driver. deploy/serve.yaml names the model.
cluster_name: moray
provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS]
auth:
  ssh_user: USER
  ssh_private_key: ~/.ssh/moray   # it is copied to the head, which starts the workers: make one for this alone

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
  - bash ~/moray/deploy/ray/install.sh
head_setup_commands: []
head_start_ray_commands:
  # The second version of Ray's autoscaler never starts the workers of a `local` provider.
  - RAY_enable_autoscaler_v2=0 bash ~/moray/deploy/ray/start.sh --head --port=6379 --node-ip-address=$MORAY_NODE_ADDRESS --autoscaling-config=~/ray_bootstrap_config.yaml
  - python ~/moray/deploy/ray/launch.py
worker_start_ray_commands:
  - bash ~/moray/deploy/ray/start.sh --address=$RAY_HEAD_IP:6379 --node-ip-address=$MORAY_NODE_ADDRESS
  - setsid --fork nohup python ~/moray/deploy/ray/follow_head.py $RAY_HEAD_IP </dev/null >/dev/null 2>&1 && sleep 1
