#!/usr/bin/env bash
# hosts.sh FOLDER, as the first process of new PID, network and mount namespaces: two sshd hosts, each with
# namespaces and a home of its own, on a bridge that leads nowhere. `ray stop` on a host can see that host alone.
set -euo pipefail
[[ $$ == 1 ]] || { echo "this must be the first process of a PID namespace" >&2; exit 2; }
folder=$1

mount -t tmpfs none /run
mkdir -p /run/sshd /tmp/ray
mount -t tmpfs none /tmp/ray

if [[ $# == 1 ]]; then
  printf '127.0.0.1 localhost\n192.0.2.1 launcher\n192.0.2.2 host2\n192.0.2.3 host3\n' > "$folder/hosts"
  mount --bind "$folder/hosts" /etc/hosts
  hostname launcher
  ip link set lo up
  ip link add switch type bridge
  ip address add 192.0.2.1/24 dev switch
  ip link set switch up
  for number in 2 3; do
    unshare --net --uts --pid --mount-proc --kill-child bash "$0" "$folder" "$number" &
    while [[ ! -e $folder/host$number/started ]]; do sleep 0.1; done
    ip link add "port$number" type veth peer name wire netns $!
    ip link set "port$number" master switch up
  done
  wait
else
  home=$folder/host$2
  hostname "host$2"
  mount -t tmpfs -o size=2g none /dev/shm
  { echo "root:*:0:0::$home:/bin/bash"; grep -v '^root:' /etc/passwd; } > "$home/passwd"
  mount --bind "$home/passwd" /etc/passwd
  mount -t tmpfs none /etc/profile.d
  touch "$home/started"
  until ip link set wire up 2>/dev/null; do sleep 0.1; done
  ip address add "192.0.2.$2/24" dev wire
  ip link set lo up
  "$(command -v sshd)" -D -e -f /dev/null -h "$folder/key" -o "AuthorizedKeysFile=$folder/key.pub" -o StrictModes=no &
  wait
fi
