#!/usr/bin/env bash
# As root on x86-64 Ubuntu 24.04 that has NVIDIA's driver: installs the rest of what a GPU host needs.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive
apt=(apt-get --yes -o DPkg::Lock::Timeout=600)  # a new machine may still be updating itself

"${apt[@]}" update
"${apt[@]}" install build-essential curl ibverbs-providers libnuma1 python3-dev python3-venv

if [[ ! -x /usr/local/cuda-13.0/bin/nvcc ]]; then
  folder=$(mktemp -d)
  trap 'rm -r "$folder"' EXIT
  curl --fail --silent --show-error --location --output "$folder/keyring.deb" \
    https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb
  "${apt[@]}" install "$folder/keyring.deb"
  "${apt[@]}" update
  "${apt[@]}" install cuda-toolkit-13-0
fi
