"""The least that a collective must move over a network, a PCIe link or a memory bus."""

import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from accl.bench.collectives import Trial

BEYOND_CACHES = 32 << 20  # Bytes a rank, from which memory's speed is taken to be a limit.


@dataclass(frozen=True)
class WireBytes:
    total: float  # Leaving all hosts together.
    busiest: float  # Leaving the host that sends most, under the best algorithm.


def least_wire_bytes(trial: Trial, hosts: Sequence[int]) -> WireBytes:
    """`hosts` gives each rank's host."""
    size, ranks = trial.bytes, range(trial.ranks)
    share = {host: count / trial.ranks for host, count in Counter(hosts).items()}
    others = len(share) - 1
    if not others:
        return WireBytes(0, 0)
    sent = dict.fromkeys(share, 0.0)
    match trial.collective:
        case "all_reduce":
            return WireBytes(2 * others * size, 2 * others * size / len(share))
        case "all_gather":  # Hosts can forward each other's blocks, but not avoid their own.
            return WireBytes(others * size, size * max(others / len(share), *share.values()))
        case "broadcast" | "reduce":
            return WireBytes(others * size, size)
        case "reduce_scatter":
            sent = {host: size * (1 - own) for host, own in share.items()}
        case "gather":
            sent = {host: size * own for host, own in share.items() if host != hosts[trial.root]}
        case "scatter":
            sent[hosts[trial.root]] = size * (1 - share[hosts[trial.root]])
        case "sendrecv":
            for rank in ranks:
                sent[hosts[rank]] += size * (hosts[rank] != hosts[(rank + 1) % trial.ranks])
        case "all_to_all" | "all_to_all_v":
            for rank in ranks:
                away = (trial.block(rank, peer) for peer in ranks if hosts[peer] != hosts[rank])
                sent[hosts[rank]] += sum(away) * trial.element.size
    return WireBytes(sum(sent.values()), max(sent.values()))


def least_pcie_bytes(trial: Trial, rank: int) -> tuple[float, float]:
    """What a rank must copy out of its GPU and into it, if all data passes through the host."""
    if trial.ranks == 1:
        return 0, 0
    size, is_root = trial.bytes, rank == trial.root
    block = size / trial.ranks
    match trial.collective:
        case "all_gather":
            return block, size - block
        case "reduce_scatter":  # Its own block could be added on the GPU.
            return size - block, block
        case "broadcast":
            return (size, 0) if is_root else (0, size)
        case "reduce":
            return (0, size) if is_root else (size, 0)
        case "gather":
            return (0, size - block) if is_root else (block, 0)
        case "scatter":
            return (size - block, 0) if is_root else (0, block)
        case "all_to_all" | "all_to_all_v":
            return size * trial.bus_factor, size * trial.bus_factor
    return size, size


def least_memory_seconds(trial: Trial, copy_rate: float) -> float | None:
    """To read what others need of each input, and write what they give to each output, once."""
    moved = sum(sum(least_pcie_bytes(trial, rank)) for rank in range(trial.ranks))
    return moved / (2 * copy_rate) if trial.asked_bytes >= BEYOND_CACHES else None


def measure_copy_rate(threads: int) -> float:
    """The bytes a second that this many threads copy in host memory together, at best."""
    pairs = [np.ones((2, max(BEYOND_CACHES, (256 << 20) // threads)), "u1") for _ in range(threads)]
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(lambda pair: np.copyto(*pair), pairs))
            times.append(time.perf_counter() - start)
    return sum(pair[0].nbytes for pair in pairs) / min(times)


@dataclass(frozen=True)
class Pcie:
    """A GPU's measured copy rates, in bytes a second."""

    to_host: float
    to_gpu: float
    both_ways: float  # Each way, while both run.
    within_gpu: float = 0.0

    def least_seconds(self, trial: Trial, links: Sequence[int]) -> float:
        """`links` gives the GPU of each rank of this machine."""
        slowest = 0.0
        for link in set(links):
            moved = [least_pcie_bytes(trial, rank) for rank, own in enumerate(links) if own == link]
            out, back = map(sum, zip(*moved, strict=True))
            both = min(out, back)
            alone = (out - both) / self.to_host + (back - both) / self.to_gpu
            slowest = max(slowest, both / self.both_ways + alone)
        return slowest
