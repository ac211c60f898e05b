#!/bin/bash
# Runs rdma_bandwidth.py on a soft device, with both ranks in one guest: rdma_emulated.sh rxe|siw
set -euo pipefail
cd "$(dirname "$0")/.."
export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 NCCL_SOCKET_IFNAME=lo

exec tools/rdma-vm "${1:?usage: rdma_emulated.sh rxe|siw}" bash -ec '
  rank() { RANK=$1 python benchmarks/rdma_bandwidth.py 198.18.0.1 --mib 16 -- -R; }
  rank 0 &
  rank 1
  wait $!'
