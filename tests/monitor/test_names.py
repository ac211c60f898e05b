"""Errors, records, traces and statistics name global ranks, and the lines of the user's program."""

import importlib
import inspect
import os
import sys
import threading

import numpy as np
import pytest

import accl
from ranks import Ranks
from watching import files_of, until


def line_above():
    return inspect.currentframe().f_back.f_lineno - 1


def in_pair(me):
    """Ranks 3 and 2, in that order, and ranks 1 and 0."""
    if "world" not in me.state:
        me.state["world"] = accl.Communicator.from_env()
    return me.state["world"].split(me.rank // 2, -me.rank, name="tp", timeout=30)


def failure(call):
    with pytest.raises(accl.Error) as caught:
        call()
    return str(caught.value), caught.value.ranks, caught.value.global_ranks


def pass_a_wrong_size(me):
    with in_pair(me) as pair:
        try:
            for step in range(3):
                pair.all_reduce(np.ones(4 + (step == 2 and me.rank == 2)))
        except accl.MismatchError as error:
            return str(error), error.ranks, error.global_ranks, line_above() - 1
    return None


def test_in_a_pair_the_rank_that_broke_the_routine_comes_first(shared_ranks):
    ranks = shared_ranks(4)
    *others, (text, local, global_ranks, line) = ranks.run(pass_a_wrong_size)
    assert others[:2] == [None, None] and (local, global_ranks) == ((0, 1), (2, 3))
    assert text.startswith('all_reduce #3 in group "tp": rank 2 (host ')
    assert "passed 5 elements, rank 3 (host " in text
    assert text.endswith(f"test_names.py:{line} in pass_a_wrong_size")


def reduce_in_helper(comm, count):
    comm.all_reduce(np.ones(count))


def skip_a_call(me):
    with accl.Communicator.from_env() as comm, pytest.raises(accl.MismatchError) as caught:
        if me.rank != 2:
            reduce_in_helper(comm, 1)
        reduce_in_helper(comm, 72)
    return str(caught.value), line_above()


def test_a_skipped_call_reads_as_ranks_at_different_lines(shared_ranks):
    for text, line in shared_ranks(4).run(skip_a_call):
        assert "the ranks are at different lines (rank 2 at " in text
        odd, usual = text.split("; ranks 0-1, 3 at ")
        assert odd.endswith(f"test_names.py:{line} in skip_a_call")
        assert f"test_names.py:{line - 1} in skip_a_call), so one may have skipped a call" in usual


def be_late(me):
    with in_pair(me) as pair:
        if me.rank % 2:
            return failure(lambda: pair.recv(np.ones(1), 1, timeout=0.3))
        threading.Event().wait(1.2)
        return line_above()


def test_a_late_rank_says_where_its_main_thread_is(shared_ranks):
    line, (text, local, global_ranks) = shared_ranks(4).run(be_late)[2:]
    assert text.startswith('receive from rank 2 with tag 0 in group "tp": rank 3 timed out')
    assert (local, global_ranks) == ((1,), (2,))
    assert "threading.py:" in text and f"test_names.py:{line} in be_late" in text


def join_a_part(me, folder):
    """As the drop-in does under torch, with no group of all the ranks."""
    if me.rank == 2:
        (folder / "draft").write_bytes(accl.unique_id())
        (folder / "draft").rename(folder / "id")
    until((folder / "id").exists)
    with accl.Communicator((folder / "id").read_bytes(), 2 - me.rank, 2, name="part") as comm:
        comm.broadcast(np.ones(1), root=0)
        (comm.send if me.rank == 2 else comm.recv)(np.ones(1), me.rank - 1)
        (record,) = accl.dump(quiet=True)
        comm.barrier()
        return record, accl.stats(), failure(lambda: comm.broadcast(np.ones(1), root=5))


def test_a_part_of_a_job_has_the_launchers_ranks(tmp_path):
    with Ranks(3, {"ACCL_TRACE_DIR": str(tmp_path)}) as ranks:
        (record, stats, rejection), _ = ranks.run(join_a_part, tmp_path, on=[1, 2])
    (group,), (broadcast, receive) = record["groups"], record["operations"]
    assert (record["rank"], group["rank"], group["global_ranks"]) == (1, 1, [2, 1])
    assert (broadcast["root"], broadcast["global_root"]) == (0, 2)
    assert (receive["peer"], receive["global_peer"]) == (0, 2)
    assert "in join_a_part" in record["sites"][receive["site"]]
    assert (stats["rank"], [peer["rank"] for peer in stats["peers"]]) == (1, [2])
    assert rejection[1:] == ((1,), (1,))
    traces = files_of(tmp_path, "trace")
    (send,) = (e["args"] for e in traces[2] if e["name"] == "send" and e["cat"] == "call")
    assert sorted(traces) == [1, 2] and send["global_peer"] == 1 and "join_a_part" in send["site"]


def call_through(me, folder):
    sys.path += [str(folder / "site-packages"), str(folder)]
    framework, own = map(importlib.import_module, ("framework", "modèle_\u4e2d"))
    with accl.Communicator(accl.unique_id(), 0, 1) as comm:
        own.step(framework, comm)
        thread = threading.Thread(target=framework.reduce, args=(comm, 3))
        thread.start()
        thread.join()
        for line in range(1, 40):  # Each code object is likely to take the last one's address.
            exec(compile("\n" * line + "comm.barrier()", f"cell{line}", "exec"))
        if (child := os.fork()) == 0:
            with accl.Communicator(accl.unique_id(), 0, 1):
                os._exit("in call_through" not in accl.dump(quiet=True)[0]["main_thread"])
        (record,) = accl.dump(quiet=True)
        sites = [record["sites"][call["site"]] for call in record["operations"]]
    return sites, os.waitpid(child, 0)[1]


def test_a_site_skips_the_frames_of_packages(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/framework.py").write_text(
        "def reduce(comm, depth):\n    return reduce(comm, depth - 1) if depth else comm.barrier()"
    )
    (tmp_path / "modèle_\u4e2d.py").write_text("def step(lib, comm):\n    lib.reduce(comm, 40)")
    with Ranks(1) as ranks:
        (((own, threaded, *cells), child),) = ranks.run(call_through, tmp_path)
    assert (
        own.startswith(f"{tmp_path}/modèle_\u4e2d.py:2 in step, from ") and "framework" not in own
    )
    assert threaded == ", from ".join(["framework.py:2 in reduce"] * 3)
    assert [site.split()[0] for site in cells] == [f"cell{n}:{n + 1}" for n in range(1, 40)]
    assert child == 0
