#!/usr/bin/env bash
# Starts Ray afresh on this node. Arguments are those of `ray start`, with --head first on the head.
# A raylet gives up if Ray's agents take over 15 s to load, as they can on a cold or busy host, and no setting lifts
# that limit. The failed try has warmed the caches.
for try in 1 2 3; do
  ray stop
  # Or an on-premises head takes the workers of its last run to be running still.
  if [[ $1 == --head ]]; then rm -f /tmp/ray/cluster-*.state; fi
  if ray start "$@"; then exit 0; fi
  echo "Ray did not start, on try $try of 3. Its reason is in /tmp/ray/session_latest/logs/raylet.out." >&2
done
exit 1
