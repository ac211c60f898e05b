#!/bin/bash
# Times an allreduce on two test hosts: with and without TLS on quick wires, and then beside Gloo over
# a round trip of 50 ms that loses 0.1% of its packets. Needs root, vde-switch and vde-wirefilter.
#
# usage: wide_area.sh [tls] [far]     both by default
set -euo pipefail
hosts=$(dirname "$0")/../tools/test-hosts
export TEST_HOSTS_PREFIX=wide$$_ NCCL_SOCKET_IFNAME=eth0 GLOO_SOCKET_IFNAME=eth0 ACCL_LOSSLESS=0
trap '"$hosts" down' EXIT

bench() {
  echo "== $1"
  shift
  python -m accl bench all_reduce --np 2 --netns "${TEST_HOSTS_PREFIX}0,${TEST_HOSTS_PREFIX}1" \
    --only in-place "$@" | grep -v '^#'
}

tls() {
  for rate in 2gbit 10gbit 25gbit; do
    "$hosts" up 2 $rate
    for encrypt in 0 1; do
      ACCL_ENCRYPT=$encrypt bench "$rate, ACCL_ENCRYPT=$encrypt" --wire-rate $rate -b 1K -e 32M \
        -f 32768 -w 3 -n 5 --repeats 5
    done
  done
}

far() {
  local sizes=(-b 1K -e 16M -f 16384 -w 2 -n 1 --repeats 3)
  "$hosts" up 2 1gbit
  "$hosts" delay 1 25 0.1
  ACCL_ENCRYPT=1 bench "50 ms, with TLS, beside Gloo" "${sizes[@]}" --against gloo
  "$hosts" up 2 1gbit
  "$hosts" nat 1
  "$hosts" delay 1 25 0.1
  ACCL_ENCRYPT=1 bench "the same with one host behind NAT" "${sizes[@]}"
}

(($#)) || set -- tls far
for part; do
  case $part in
    tls | far) $part ;;
    *) sed -n '2,5s/^# \?//p' "$0"; exit 2 ;;
  esac
done
