"""Times CUDA calls of several torch groups at once, and how long a call holds its caller.

torchrun --nproc-per-node 3 benchmarks/groups_at_once.py accl|nccl

NCCL refuses ranks that share a GPU, so on one GPU each rank claims a host of its own.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

KIB, MIB = 2**10, 2**20
LATE_SECONDS = 2


def ones(size: int) -> torch.Tensor:
    return torch.ones(size // 4, device="cuda")


def warm_pair(other: int) -> dist.ProcessGroup:
    """A group of ranks 0 and `other`, which has set up its collectives and transfers."""
    group = dist.new_group([0, other])
    if dist.get_rank() in (0, other):
        dist.all_reduce(ones(MIB), group=group)
        for sender, receiver in ((0, other), (other, 0)):
            if dist.get_rank() == sender:
                dist.send(ones(MIB), receiver, group)
            else:
                dist.recv(ones(MIB), sender, group)
    torch.cuda.synchronize()
    return group


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    torch.cuda.current_stream().synchronize()
    return time.perf_counter() - start


def beside_a_late_peer(late: dist.ProcessGroup, prompt: dist.ProcessGroup) -> float:
    waiting, small = ones(MIB), ones(MIB)
    if dist.get_rank() == 1:
        time.sleep(LATE_SECONDS)
        return seconds_of(lambda: dist.all_reduce(waiting, group=late))
    if dist.get_rank() == 0:
        dist.all_reduce(waiting, group=late, async_op=True)
    return seconds_of(lambda: dist.all_reduce(small, group=prompt))


def receive_posted_early(first: dist.ProcessGroup, second: dist.ProcessGroup) -> float:
    message, summed = ones(MIB), ones(MIB)

    def run() -> None:
        if dist.get_rank() == 0:
            work = dist.irecv(message, 1, first)
            dist.all_reduce(summed, group=second)
            work.wait()
        elif dist.get_rank() == 1:
            dist.all_reduce(summed, group=second)
            dist.send(message, 0, first)

    return seconds_of(run)


def crossed_transfers(*groups: dist.ProcessGroup) -> float:
    sent, received = ones(64 * MIB), ones(64 * MIB)

    def run() -> None:
        if (rank := dist.get_rank()) < 2:
            receive = dist.irecv(received, 1 - rank, groups[rank])
            dist.isend(sent, 1 - rank, groups[1 - rank]).wait()
            receive.wait()

    return seconds_of(run)


def hold_of_an_async_call(size: int) -> float:
    tensor = ones(size)
    torch.cuda.synchronize()
    start = time.perf_counter()
    dist.all_reduce(tensor, async_op=True)
    return time.perf_counter() - start


def hold_among_others(tensor: torch.Tensor) -> float:
    """As in a training step, where the thread is warm and earlier calls are pending."""
    times = []
    for _ in range(9):
        start = time.perf_counter()
        dist.all_reduce(tensor, async_op=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def reserved_by_awaited_calls() -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(16):
        dist.all_reduce(ones(32 * MIB), async_op=True).wait()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_reserved()


def report(name: str, repeats: int, case: Callable[..., float], *arguments: object) -> None:
    times = []
    for _ in range(repeats):
        dist.barrier()
        times.append(case(*arguments))
        torch.cuda.synchronize()
    if dist.get_rank() == 0:
        print(f"{name}: {statistics.median(times) * 1e3:.3f} ms")


def main() -> None:
    if torch.cuda.device_count() < 3:
        os.environ.setdefault("NCCL_HOSTID", os.environ["RANK"])
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(sys.argv[1], timeout=timedelta(seconds=30))
    first, second, other = warm_pair(1), warm_pair(1), warm_pair(2)
    report("1 MiB beside a call that waits for a late peer", 3, beside_a_late_peer, first, other)
    report("a receive posted before another group's call", 5, receive_posted_early, first, second)
    report("64 MiB each way, in two groups", 5, crossed_transfers, first, second)
    for size, repeats in ((4 * KIB, 21), (25 * MIB, 5), (512 * MIB, 1)):
        report(f"hold of an async call of {size} bytes", repeats, hold_of_an_async_call, size)
        report("    and of one among others", 1, hold_among_others, ones(size))
    reserved = reserved_by_awaited_calls()
    if dist.get_rank() == 0:
        print(f"reserved by 16 awaited calls of 32 MiB: {reserved // MIB} MiB")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
