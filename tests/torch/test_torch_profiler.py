"""Calls appear in torch's profiler as NCCL's and Gloo's do, and in accl.stats() and accl.dump()."""

import json
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import accl
from torch_ranks import both_modes, cpu_only, cuda_only, finish, on_ranks


def events_of(profiler):
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := f"{folder}/trace.json")
        events = json.loads(Path(path).read_bytes())["traceEvents"]
    return sorted((event for event in events if event["ph"] == "X"), key=lambda event: event["ts"])


def watching_the_cpu():
    return profile(activities=[ProfilerActivity.CPU], record_shapes=True)


@on_ranks
def test_each_call_has_its_event_and_the_metadata_of_nccl(me):
    odd = dist.new_group(list(range(1, me.size, 2)))
    block, whole = me.blank(2, 3), me.blank(2 * me.size, 3)
    with watching_the_cpu() as profiler:
        dist.all_reduce(block, async_op=True).wait()
        dist.broadcast(block, src=1)
        dist.all_gather(list(whole.chunk(me.size)), block)
        dist.all_to_all_single(whole, whole.clone(), [2] * me.size, [2] * me.size)
        if me.rank % 2:
            dist.send(block.double(), me.rank - 1)
            dist.all_reduce(block, group=odd)
        else:
            dist.recv(block.double(), me.rank + 1)
    titles = ["all_reduce", "broadcast", "all_gather", "all_to_all"]
    titles += ["send", "all_reduce"] if me.rank % 2 else ["recv"]
    ours = [event for event in profiler.events() if event.name.startswith("accl:")]
    assert [event.name for event in ours] == [f"accl:{title}" for title in titles]
    assert all(event.is_async for event in ours) and ours[1].input_shapes == [[2, 3]]

    found = [
        event["args"] for event in events_of(profiler) if event["name"] == "record_param_comms"
    ]
    fields = ["Collective name", "In msg nelems", "Out msg nelems", "dtype", "Group size"]
    assert [[args[field] for field in fields] for args in found[:5]] == [
        ["allreduce", 6, 6, "Float", me.size],
        ["broadcast", 6, 6, "Float", me.size],
        ["all_gather", 6, 6 * me.size, "Float", me.size],
        ["all_to_allv", 6 * me.size, 6 * me.size, "Float", me.size],
        [titles[4], 6, 6, "Double", me.size],
    ]
    assert found[0]["Process Group Description"] == "default_pg"
    assert str(found[3]["In split size"]) == str([2] * me.size)
    if me.rank % 2:
        assert found[5]["Process Group Name"] == odd.group_name
        # Torch lists them by their stride, which a group of one lacks, as with NCCL.
        ranks = list(range(1, me.size, 2)) if me.size > 2 else []
        assert str(found[5]["Process Group Ranks"]) == str(ranks)
        dist.destroy_process_group(odd)


@cpu_only
@both_modes
@on_ranks
def test_an_event_lasts_as_long_as_its_call_and_not_until_the_wait(me, async_op):
    with watching_the_cpu() as profiler:
        dist.barrier()
        time.sleep(0.2 if me.rank == 1 else 0)
        start = time.monotonic()
        work = dist.all_reduce(me.blank(5), async_op=async_op)
        while work and not work.is_completed():
            time.sleep(0.01)
        took = time.monotonic() - start
        time.sleep(0.3)
        finish(work)
    (event,) = [event for event in events_of(profiler) if event["name"] == "accl:all_reduce"]
    if me.rank != 1:
        assert took / 2 < event["dur"] / 1e6 < took + 0.25


@cpu_only
@on_ranks
def test_a_call_may_outlast_the_profiler(me):
    tensor = torch.ones(5)
    if me.rank == 0:
        with watching_the_cpu():
            work = dist.all_reduce(tensor, async_op=True)
        with watching_the_cpu() as second:
            dist.send(torch.ones(1), 1)
            work.wait()
        assert [e.name for e in second.events() if e.name.startswith("accl:")] == ["accl:send"]
    else:
        if me.rank == 1:
            dist.recv(torch.ones(1), 0)
        dist.all_reduce(tensor)
    assert tensor.tolist() == [me.size] * 5


@cuda_only
@both_modes
@on_ranks
def test_a_cuda_call_spans_its_work_on_the_gpu(me, async_op):
    tensor = me.blank(8 << 20)
    dist.all_reduce(tensor)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        finish(dist.all_reduce(tensor, async_op=async_op))
        torch.cuda.synchronize()
    events = events_of(profiler)
    work = [event for event in events if event["cat"] in ("kernel", "gpu_memcpy")]
    spans = [event for event in events if event["cat"] == "gpu_user_annotation"]
    assert work and {span["name"] for span in spans} == {"accl:all_reduce"}
    assert min(span["ts"] for span in spans) <= work[0]["ts"] + 1
    assert max(span["ts"] + span["dur"] for span in spans) >= work[-1]["ts"] + work[-1]["dur"] - 1


@cpu_only
@on_ranks
def test_stats_and_dumps_cover_torch_groups(me):
    def reduced():
        rows = accl.stats()["calls"]
        return sum(r["bytes"] for r in rows if (r["group"], r["operation"]) == ("world", "reduce"))

    before = reduced()
    dist.reduce(me.blank(25), dst=0)
    assert reduced() == before + 100
    record = accl.dump(quiet=True)[0]
    assert record["rank"] == me.rank and record["operations"][-1]["operation"] == "reduce"
