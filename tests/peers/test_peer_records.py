"""Lone kernels, graph replays and stuck streams, in the record and in the trace."""

import collections

import numpy as np
import pytest

import accl
import layouts
from places import Place
from ranks import Ranks
from watching import files_of, spans, until

pytestmark = pytest.mark.gpu

SMALL, LARGE = 100, 5_000_000


def call_and_replay(comm, place):
    stream = place.cupy.cuda.get_current_stream()
    small, large = place.full(SMALL, 1), place.full(LARGE, 1)
    comm.all_reduce(small)
    comm.all_reduce(large)
    comm.synchronize()
    comm.barrier()
    stream.begin_capture(place.cupy.cuda.runtime.streamCaptureModeThreadLocal)
    comm.all_reduce(small)
    graph = stream.end_capture()
    graph.upload(stream)
    stream.synchronize()
    comm.barrier()
    for _ in range(3):
        graph.launch(stream)
    stream.synchronize()
    comm.synchronize()
    place.check(small, np.full(SMALL, comm.size**4, "float32"))
    comm.barrier()
    records = accl.dump(quiet=True)
    comm.barrier()
    return next(record for record in records if record["rank"] == comm.rank)["operations"]


@pytest.mark.parametrize(
    ("name", "lone", "stages"),
    [
        ("2 threads", {SMALL, LARGE}, {"kernel"}),
        ("time-sliced processes", set(), {"kernel"}),
        ("threads without peer access", {SMALL}, {"copy out", "reduce", "copy in"}),
    ],
)
def test_every_kind_of_cuda_call_is_recorded_and_traced(tmp_path, name, lone, stages):
    layout = layouts.LAYOUTS[name]
    layout = layout._replace(env=(*layout.env, ("ACCL_TRACE_DIR", str(tmp_path))))
    with layouts.start(layout, tmp_path) as ranks:
        results = ranks.run(
            layouts.on_each_rank, layout.threads, "cuda", call_and_replay, timeout=60
        )
    calls = [call for call in results[0][0] if call["memory"] == "cuda"]
    assert [(call["number"], call["count"], "replayed" in call) for call in calls] == [
        (1, SMALL, False),
        (2, LARGE, False),
        *((number, SMALL, True) for number in (3, 4, 5)),
    ]
    for call in calls:
        assert (call["state"], "lone_kernel" in call) == ("done", call["count"] in lone), call

    events = files_of(tmp_path, "trace")[0]
    (call,) = spans(events, cat="call", memory="cuda", number=2)
    slices = collections.defaultdict(list)
    for stage in spans(events, cat="stage", number=2):
        if call["ts"] - 1 <= stage["ts"] <= call["ts"] + call["dur"]:
            slices[stage["name"]].append(stage["args"]["slice"])
    for stage in stages:
        assert slices[stage] and set(slices[stage]) == set(range(max(slices[stage]) + 1)), slices


def set_up(me):
    comm = me.state["comm"] = accl.Communicator.from_env(timeout=60)
    me.state["array"] = Place("cuda").full(SMALL, 1)
    comm.all_reduce(me.state["array"])
    comm.synchronize()


def enqueue_two(me):
    for _ in range(2):
        me.state["comm"].all_reduce(me.state["array"], async_op=True)


def dump_when_stuck(me):
    until(lambda: accl.stats()["oldest_call_seconds"] > 0.3)
    return accl.dump(quiet=True)[0]


def test_a_stuck_stream_shows_its_queue_and_who_is_behind():
    with Ranks(2) as ranks:
        ranks.run(set_up)
        ranks.run(enqueue_two, on=[0])
        (record,) = ranks.run(dump_when_stuck, on=[0])
        ranks.run(enqueue_two, on=[1])
        ranks.run(set_up)
    running, queued = record["operations"][-2:]
    assert running.items() >= {"state": "running", "number": 2, "waiting_for": 1}.items()
    assert queued.items() >= {"state": "queued", "memory": "cuda", "count": SMALL}.items()
    assert "behind, has not begun CUDA all_reduce #2" in record["groups"][0]["verdict"]
