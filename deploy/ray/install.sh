#!/usr/bin/env bash
# Installs the synced checkout on this node, at the same versions as on every other. Arguments are further packages.
set -euo pipefail
cd ~/moray
. deploy/ray/environment.sh

if nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; then extras="[${MORAY_EXTRAS:-cuda,deepep}]"; else extras=; fi
[[ -x .venv/bin/pip ]] || "${MORAY_PYTHON:-python3}" -m venv .venv
.venv/bin/pip install --quiet -c constraints.txt --editable ".$extras" "$@"

# The launcher's commands, `ray down` among them, run in a shell that reads this file.
line='. ~/moray/deploy/ray/environment.sh'
grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >> ~/.bashrc
