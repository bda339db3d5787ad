# Read on every node before Ray starts, so whatever is exported here reaches the ranks. For example:
#   export NCCL_IB_HCA=mlx5 NCCL_SOCKET_IFNAME=eth1 GLOO_SOCKET_IFNAME=eth1
#   export MORAY_EXTRAS=cuda MORAY_PYTHON=python3.12   # without DeepEP, and with another Python
# Export HF_TOKEN, MORAY_API_KEY and MORAY_ADMIN_KEY in secrets.env beside this file, which git ignores.
if [ -f ~/moray/deploy/ray/secrets.env ]; then . ~/moray/deploy/ray/secrets.env; fi

export PATH="$HOME/moray/.venv/bin:$PATH"
# A cloud image may hold several toolkits, and default to an older one.
if [ -x /usr/local/cuda-13.0/bin/nvcc ]; then export CUDA_HOME="${CUDA_HOME:-/usr/local/cuda-13.0}"; fi
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
export RAY_worker_niceness=0   # Ray would run the ranks at a low priority
# Ray's own limits, of 30 and 60 s, are too short for a cold or busy host.
export RAY_DASHBOARD_STARTUP_TIMEOUT_S=300 RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT=300

# Ray uses the network that the launcher came by, even where the default route is another.
MORAY_NODE_ADDRESS=$(echo "${SSH_CONNECTION:-}" | cut -d ' ' -f 3)
ulimit -n "$(ulimit -Hn)"
ulimit -l "$(ulimit -Hl)"
