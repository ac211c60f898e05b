"""A program on the drop-in dumps its record on a signal, and after an abort that ends a hang."""

import signal
import threading
import time

import libnccl as nccl
import numpy as np

from ranks import Ranks
from watching import dump_on_signal, files_of


def add(me):
    return nccl.total(me.state["comm"], 1)


def hang_until_a_watchdog_aborts(me):
    array = np.ones(1, "int32")
    call = ("AllReduce", array, array, 1, nccl.INT32, nccl.SUM, me.state["comm"], None)
    me.state["hung"] = threading.Thread(target=nccl.attempt, args=call)
    me.state["hung"].start()
    time.sleep(0.5)


def abort(me):
    nccl.call("CommAbort", me.state["comm"])
    me.state["hung"].join()


def test_a_signal_and_an_abort_dump_the_record(tmp_path):
    with Ranks(2, nccl.WITHOUT_GPUS | {"ACCL_DUMP_DIR": str(tmp_path)}) as ranks:
        assert nccl.join(ranks).run(add) == [2, 2]
        ranks.run(hang_until_a_watchdog_aborts, on=[0])
        text = dump_on_signal(ranks, 1, signal.SIGURG)
        assert f"pid {ranks.pid(1)}): behind, has not begun all_reduce #" in text
        (aborted,) = ranks.attempt(abort, on=[0])
    assert aborted.ok and "waiting for rank 1" in aborted.stderr, aborted
    assert files_of(tmp_path, "record")[0]["operations"][-1]["state"] == "failed"
