"""Programs that follow the docs of release 0.1.0. These tests pass on that release too.

Change one only for a break whose upgrade step is in CHANGELOG.md.
"""

import os
import signal
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import accl
from accl import cli, topo
from accl.tuning import Rule
from ranks import Ranks, free_port
from release_files import LOOPBACK, STORED, flags_of, stored

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def ranks():
    with Ranks(3, lambda rank: LOOPBACK | {"NCCL_HOSTID": "aab"[rank]}) as started:
        yield started


def full(value, count=2):
    return np.full(count, value, np.float32)


def collectives(me):
    rank = me.rank
    with accl.Communicator.from_env(name="job", timeout=60) as comm:
        assert (comm.rank, comm.size, comm.name, comm.closed) == (rank, 3, "job", False)
        array, out, blocks = full(rank + 1), full(0), full(0, 6)
        for op, result in {"sum": 6, "prod": 6, "min": 1, "max": 3, "avg": 2}.items():
            assert comm.all_reduce(array, op, out) is None and list(out) == [result] * 2
        comm.all_reduce(array, op="premul_sum", out=out, factor=rank, timeout=60)
        assert list(out) == [8, 8]
        comm.all_reduce(array, out=out, compression="bf16")
        assert list(out) == [6, 6]
        comm.all_reduce(bits := np.array([1 << rank]), "bor")
        assert list(bits) == [7]
        comm.reduce(array, 1, "max", out)
        assert rank != 1 or list(out) == [3, 3]
        comm.all_gather(array, blocks)
        assert list(blocks) == [1, 1, 2, 2, 3, 3]
        comm.reduce_scatter(blocks, out, "sum")
        assert list(out) == [3 * (rank + 1)] * 2
        comm.scatter(blocks if rank == 2 else None, out, 2)
        assert list(out) == list(array)
        parts = [full(0) for _ in range(3)]
        comm.gather(array, parts if rank == 1 else None, 1)
        assert rank != 1 or list(np.concatenate(parts)) == list(blocks)
        comm.all_to_all(blocks)
        assert list(blocks) == [rank + 1] * 6
        uneven = full(0, 3 * (rank + 1))
        comm.all_to_all(blocks, uneven, [1, 2, 3], [rank + 1] * 3)
        assert list(uneven) == list(np.repeat([1, 2, 3], rank + 1))
        comm.broadcast(text := bytearray([rank]), 2)
        assert text == b"\2"
        work = comm.all_reduce(blocks[::2], async_op=True)
        assert isinstance(work, accl.Work) and work.wait(timeout=60) is True and work.done()
        assert list(blocks) == [6, rank + 1] * 3
        comm.barrier()

        after, before = (rank + 1) % 3, (rank - 1) % 3
        comm.batch([accl.Send(array, after, 5), accl.Recv(out, before, 5)])
        assert list(out) == [before + 1] * 2
        work = comm.recv(out, tag=1, async_op=True)
        comm.send(array, after, 1)
        comm.synchronize()
        assert work.source == before
        comm.send(array, after, async_op=True)
        assert comm.recv(out) == before
        comm.recv(out, tag=9, async_op=True)  # Closing cancels it.

        if part := comm.split(0 if rank else None, key=-rank, name="pair"):
            assert (part.rank, part.size, part.name) == (2 - rank, 2, "pair")
            part.close()
        assert (part is None) == (rank == 0)
        best = comm.candidates("all_reduce", 25 << 20)[0]
        rule = Rule("all_reduce", min_bytes=16 << 20, algorithm=best.algorithm, connections=8)
        comm.set_rules([rule, *comm.rules()])
        assert comm.rules() == [rule] and best.seconds > 0
    assert comm.closed
    accl.reduce_local([full(1), full(2)], out, "sum")
    assert list(out) == [3, 3]


def errors(me):
    with accl.Communicator.from_env(timeout=60) as comm:
        with pytest.raises(accl.InvalidArgumentError) as caught:
            comm.all_reduce(full(1), "band")
        assert isinstance(caught.value, ValueError)
        comm.barrier()
    with accl.Communicator.from_env(timeout=60) as comm:
        with pytest.raises(accl.MismatchError) as caught:
            comm.all_reduce(full(1, 3 if me.rank == 1 else 2))
        assert list(caught.value.ranks) == [1]
    for call in ("gather", "scatter"):
        with accl.Communicator.from_env(timeout=60) as comm:
            block, blocks = full(1, 3 if me.rank == 1 else 2), full(1, 6) if me.rank == 0 else None
            with pytest.raises(accl.MismatchError):
                getattr(comm, call)(*((block, blocks) if call == "gather" else (blocks, block)))
                comm.barrier()


def monitoring(me):
    import accl.metrics

    with accl.Communicator.from_env(name="watched", timeout=60) as comm:
        comm.all_reduce(full(1))
        comm.gather(full(1), full(0, 6) if me.rank == 0 else None)
        comm.scatter(full(1, 6) if me.rank == 0 else None, full(0))
        stats = accl.stats()
        assert (stats["rank"], stats["open_groups"], stats["oldest_call_seconds"]) == (
            me.rank,
            1,
            0,
        )
        rows = {row["operation"]: row for row in stats["calls"] if row["group"] == "watched"}
        assert set(rows) == {"all_reduce", "gather", "scatter"}
        for row in rows.values():
            assert (row["memory"], row["calls"], row["bytes"], row["failures"]) == ("host", 1, 8, 0)
            assert sum(row["latency"]) == 1 and row["seconds"] > 0
            assert len(row["latency"]) == len(accl.monitor.LATENCY_BOUNDS)
        for peer in stats["peers"]:
            assert peer["host"] == "aab"[peer["rank"]] and peer["reconnects"] == 0
            assert peer["collective_wait_seconds"] + peer["transfer_wait_seconds"] >= 0
            assert peer["sent_bytes"] + peer["received_bytes"] >= 0
        (record,) = accl.dump(quiet=True)
        assert (record["format"], record["reason"]) == ("accl-record", "call")
        assert [call["operation"] for call in record["operations"][-2:]] == ["gather", "scatter"]
        assert list(accl.metrics.Collector().collect())
        comm.barrier()


@pytest.mark.parametrize("program", [collectives, errors, monitoring])
def test_a_python_program(ranks, program):
    ranks.run(program)


def survive(me, port):
    comm = accl.Communicator.from_env(timeout=60)
    comm.all_reduce(full(1))
    if me.rank == 0:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        page = direct.open(f"http://127.0.0.1:{port}/metrics", timeout=60).read().decode()
    comm.barrier()
    if me.rank == 1:
        comm.recv(full(0), 0), comm.recv(full(0), 2)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(accl.PeerLostError) as caught:
        comm.send(full(0), 1)
        comm.all_reduce(full(1))
    assert list(caught.value.ranks) == [1]
    with comm as failed:
        comm = failed.shrink()
    with comm:
        comm.all_reduce(array := full(1))
        assert list(comm.parent_ranks) == [0, 2] and list(array) == [2, 2]
    return page if me.rank == 0 else None


def test_a_job_serves_metrics_and_outlives_a_rank():
    port = free_port()
    with Ranks(3, lambda rank: LOOPBACK | ({} if rank else {"ACCL_METRICS": str(port)})) as ranks:
        first, killed, last = ranks.attempt(survive, port)
    assert first.ok and last.ok and killed.exit_code == -signal.SIGKILL, f"{first}{killed}{last}"
    call = '{group="world",memory="host",operation="all_reduce",rank="0"}'
    for name, value in {"calls_total": 1, "bytes_total": 8, "failures_total": 0}.items():
        assert f"accl_{name}{call} {value}.0" in first.value
    totals = ["peer_wait_seconds_total", "peer_bytes_total", "peer_reconnects_total"]
    for name in [*totals, "call_duration_seconds", "open_groups", "oldest_call_seconds"]:
        assert f"# TYPE accl_{name} " in first.value


def test_the_topology_in_python():
    machine = topo.load(str(STORED / "mesh.json")).select([0, 3])
    assert [(gpu.index, gpu.numa_node) for gpu in machine.gpus] == [(0, 0), (3, 1)]
    assert [nic.names for nic in machine.nearest_nics(machine.gpus[1])] == [("mlx5_1",)]
    assert machine.setting().startswith("v1;") and isinstance(topo.core_setting(), str)
    assert isinstance(topo.discover().gpus, tuple)


def test_every_name_command_and_flag_is_there():
    old, flags = stored("names.json"), flags_of(cli.build_parser())
    assert set(old["python"]) <= set(accl.__all__)
    sweeps = {f"bench {name}": old["flags"]["bench all_reduce"] for name in old["collectives"]}
    for command, known in (old["flags"] | sweeps).items():
        assert set(known) <= set(flags[command]), command


def test_a_cpp_program(tmp_path, capsys):
    assert not cli.main(["info", "--libdir"]) and not cli.main(["info", "--includedir"])
    lib, include = capsys.readouterr().out.splitlines()
    source, program = Path(__file__).with_name("program.cpp"), tmp_path / "program"
    flags = [f"-I{include}", f"-L{lib}", f"-Wl,-rpath,{lib}", "-laccl", "-pthread"]
    subprocess.run(["c++", "-std=c++20", source, *flags, "-o", program], check=True, timeout=200)
    out = subprocess.check_output([program], env=os.environ | LOOPBACK, text=True, timeout=60)
    assert out.split() == ["3", "1.5", "7", "1", "mismatch"]
