"""ACCL_TRACE_DIR gets a trace from each rank, and `accl trace` merges them."""

import gzip
import json
import os
import resource
import signal
import time

import numpy as np
import pytest

import accl
from places import failure_of
from ranks import Ranks
from release_files import SAMPLES
from watching import command, files_of, join, reduce, spans, until

VERSION_1 = SAMPLES / "dumps"
COUNT = 1 << 20
ODD_NAME = 'a "b"\\\n\x01é'


def work(me):
    with accl.Communicator.from_env(name=ODD_NAME) as comm:
        comm.all_reduce(np.ones(COUNT, "float32"))
        time.sleep(0.3 * (me.rank == 1))
        for _ in range(20):
            comm.barrier()
        peer = me.rank ^ 1
        comm.batch([accl.Send(np.ones(5), peer), accl.Recv(np.ones(5), peer)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    env = {"ACCL_TRACE_DIR": str(folder), "NCCL_SOCKET_IFNAME": "lo"}
    with Ranks(4, lambda rank: env | {"NCCL_HOSTID": "aabb"[rank]}) as ranks:
        ranks.run(work)
    return folder


def test_every_stage_of_every_slice_lies_within_its_call(folder):
    traces = files_of(folder, "trace")
    assert sorted(traces) == [0, 1, 2, 3]
    for events in traces.values():
        (call,) = spans(events, name="all_reduce")
        assert call["args"].items() >= {"group": ODD_NAME, "bytes": 4 * COUNT, "number": 1}.items()
        stages = spans(events, cat="stage", number=1)
        for stage in stages:
            assert call["ts"] - 1 <= stage["ts"] <= call["ts"] + call["dur"] - stage["dur"] + 1
        slices = {stage["args"]["slice"] for stage in stages}
        assert len(slices) > 1
        for name in ("copy out", "reduce", "send", "receive", "copy in"):
            assert {stage["args"]["slice"] for stage in stages if stage["name"] == name} == slices
        # Each rank exchanges its half with the other host.
        assert sum(s["args"]["bytes"] for s in stages if s["name"] == "send") == 2 * COUNT
        assert len(spans(events, cat="call", name="receive", bytes=40)) == 1
    assert spans(traces[0], name="wait", peer=1, number=1)
    waits = spans(traces[0], name="wait for call", peer=1, number=2)
    assert sum(wait["dur"] for wait in waits) > 50_000


@pytest.mark.parametrize("skew", [0, 3_000_000, -50_000])
def test_merging_lines_up_a_host_whose_clock_is_wrong(folder, tmp_path, capsys, skew):
    for rank, events in files_of(folder, "trace").items():
        if rank >= 2:
            events[0]["args"]["clock"] = "another"
            events[0]["args"]["base_unix_seconds"] -= 86400
            for event in spans(events):
                event["ts"] += 86400e6 + skew
        (tmp_path / f"rank{rank}.trace.json").write_text(json.dumps(events))
    output = tmp_path / "all.json.gz"
    status, out, _ = command(capsys, "trace", tmp_path, "-o", output)
    events = json.loads(gzip.decompress(output.read_bytes()))["traceEvents"]
    assert status == 0 and f"wrote {len(spans(events))} spans of 4 ranks" in out
    for number in range(2, 22):
        calls = spans(events, name="barrier", number=number)
        assert sorted(call["pid"] for call in calls) == [1, 2, 3, 4]
        assert max(c["ts"] for c in calls) <= min(c["ts"] + c["dur"] for c in calls) + 1


def test_merging_takes_a_file_cut_short_and_names_one_that_is_no_trace(folder, tmp_path, capsys):
    whole = next(folder.glob("rank0*")).read_text()
    (tmp_path / "rank0.trace.json").write_text(whole[:-50])
    (tmp_path / "rank1.trace.json").write_text('[{"ph": "X"}]')
    (tmp_path / "rank2.trace.json").write_text(whole.replace('"version":1', '"version":2'))
    status, out, err = command(capsys, "trace", tmp_path, "-o", tmp_path / "all.json")
    assert status == 0 and f"wrote {len(spans(json.loads(whole))) - 1} spans of 1 rank " in out
    assert "rank1.trace.json: it is not a trace" in err and "it has version 2" in err
    assert "rank0.trace.json is cut short" in err


def dump_as_a_latin_1_host(me):
    os.environb[b"NCCL_HOSTID"] = b"caf\xe9"
    with accl.Communicator.from_env() as comm:
        comm.barrier()
        return accl.dump(quiet=True)[0]["host"]


def test_a_name_that_is_not_utf_8_is_repaired_in_traces_and_records(tmp_path):
    with Ranks(1, {"ACCL_TRACE_DIR": str(tmp_path), "ACCL_DUMP_DIR": str(tmp_path)}) as ranks:
        assert ranks.run(dump_as_a_latin_1_host) == ["caf\ufffd"]
    assert files_of(tmp_path, "trace")[0][0]["args"]["host"] == "caf\ufffd"
    assert files_of(tmp_path, "record")[0]["groups"][0]["members"][0]["host"] == "caf\ufffd"


def merge(capsys, folder, text):
    (folder / "rank0.trace.json").write_bytes(text if isinstance(text, bytes) else text.encode())
    status, _, err = command(capsys, "trace", folder, "-o", folder / "all.json")
    return err if status else json.loads((folder / "all.json").read_text())["traceEvents"]


def test_version_1_stays_readable_wherever_it_is_cut(tmp_path, capsys):
    text = (VERSION_1 / "rank0.trace.json").read_text().replace('"world"', '"a}},b"')
    events = merge(capsys, tmp_path, text)
    assert spans(events, name="all_reduce", number=1)[0]["args"]["group"] == "a}},b"
    assert merge(capsys, tmp_path, text.replace("\n", "\r\n").encode("utf-16")) == events
    assert merge(capsys, tmp_path, text.rstrip("]\n") + ",\n\0\0\0\0") == events
    assert merge(capsys, tmp_path, text[: text.rindex('b"')]) == events[:-1]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: "", "it is empty"),
        (lambda text: gzip.compress(text.encode()), "it is compressed"),
        (lambda text: text.replace("process_name", '"'), "it is not JSON: Expecting"),
        (lambda text: text.replace('"dur"', '"span"'), "is damaged"),
        (lambda text: text.replace('"dur"', '"span"').replace('n": 1', 'n": 2'), "is newer"),
    ],
)
def test_a_trace_that_cannot_be_used_is_named_with_its_fault(tmp_path, capsys, spoil, cause):
    assert cause in merge(capsys, tmp_path, spoil((VERSION_1 / "rank0.trace.json").read_text()))


def test_the_output_may_be_a_pipe_but_no_folder(tmp_path, capsys):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert command(capsys, "trace", VERSION_1, "-o", pipe)[0] == 0
        assert json.loads(reader.read())["accl"]["version"] == 1 and pipe.is_fifo()
    for output in (".", tmp_path / "no" / "all.json"):
        with pytest.raises(SystemExit):
            command(capsys, "trace", VERSION_1, "-o", output)
        assert "cannot write" in capsys.readouterr().err


def end_abruptly(me):
    if me.rank == 0:
        failure_of(lambda: reduce(me))
        os._exit(0)
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_file_is_whole_after_a_kill_or_a_failure(tmp_path):
    with Ranks(2, {"ACCL_TRACE_DIR": str(tmp_path)}) as ranks:
        ranks.run(join)
        until(lambda: all(b"all_reduce" in file.read_bytes() for file in tmp_path.iterdir()))
        ranks.attempt(end_abruptly)
    traces = files_of(tmp_path, "trace")
    assert [call["args"]["state"] for call in spans(traces[0], cat="call")] == ["done", "failed"]
    assert len(spans(traces[1], cat="call")) == 1


def trace_under_a_limit(me, folder):
    os.environ["ACCL_TRACE_DIR"] = str(folder / "file" / "below")
    accl.Communicator.from_env().close()
    os.environ["ACCL_TRACE_DIR"] = str(folder)
    with accl.Communicator.from_env() as comm:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        for _ in range(2000):
            comm.barrier()


def test_a_bad_folder_or_a_full_disk_costs_only_the_trace(tmp_path):
    (tmp_path / "file").touch()
    with Ranks(1) as ranks:
        (outcome,) = ranks.attempt(trace_under_a_limit, tmp_path)
    assert outcome.ok and "writes no trace" in outcome.stderr and "ends here" in outcome.stderr
    assert len(spans(files_of(tmp_path, "trace")[0], cat="call")) < 2000
