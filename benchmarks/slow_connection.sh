#!/bin/bash
# Times a 32 MiB allreduce on two test hosts, then again with its busiest connection slowed tenfold.
# Needs root.
set -euo pipefail
hosts=$(dirname "$0")/../tools/test-hosts
export TEST_HOSTS_PREFIX=slowed$$_
first=${TEST_HOSTS_PREFIX}0
trap '"$hosts" down' EXIT
"$hosts" up 2 2gbit 500mbit

bench() {
  python -m accl bench all_reduce --np 4 --netns "$first,${TEST_HOSTS_PREFIX}1" --wire-rate 2gbit \
    --only in-place -w 5 -n 5 --repeats 5 | tail -n "$1"
}

# The sum of the two ports of the connection that has carried most, once that is over 2 MB.
busiest() {
  ip netns exec "$first" ss -tinHO state established | awk '
    match($0, /bytes_acked:[0-9]+/) {
      bytes = substr($0, RSTART + 12, RLENGTH - 12) + 0
      sub(/.*:/, "", $3); sub(/.*:/, "", $4)
      if (bytes > most) { most = bytes; ports = $3 + $4 }
    }
    END { if (most > 2e6) print ports }'
}

bench 2
bench 1 &
until ports=$(busiest) && [[ -n $ports ]]; do
  kill -0 $!
  sleep 0.05
done
# The class that test-hosts gives this connection.
tc -n "$first" class change dev eth0 parent 1:1 classid "$(printf 1:%x $((256 + ports / 2 % 256)))" \
  htb rate 1mbit ceil 50mbit cburst 512k quantum 65536
wait $!
