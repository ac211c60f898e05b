"""The drop-in without a timeout. This takes ten minutes, so name this file to run it."""

import time

from matrix import scenario


@scenario(fronts=["dropin"], transports=("shm", "tcp"))
def test_a_frozen_rank_fails_a_call_and_a_slow_one_does_not(cell):
    cell.place([*cell.layout, 0]).join()
    cell.run("split", "with frozen", [0, 1])
    cell.run("split", "with slow", [2, 3])
    cell.freeze(1)
    cell.start("check_sum", "with slow", on=[2])
    (outcome,) = cell.attempt("check_sum", "with frozen", on=[0], timeout=630)
    cell.expect([outcome], "timeout", "after 600 s", "frozen", names=[1])
    time.sleep(3)
    cell.run("check_sum", "with slow", on=[3])
    (waited,) = cell.succeed([2])
    assert waited.stderr.count("still waiting") == 5  # After 30, 60, 120, 240 and 480 seconds.
    assert cell.named(waited.stderr) == [3]
    cell.thaw(1)
    cell.recover()
