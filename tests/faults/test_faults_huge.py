"""Each rank needs 4 GiB, and as much again on the way to a GPU."""

import numpy as np

from matrix import scenario

COUNT = 2**32 + 1001
PLACES = [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, COUNT - 1]


def sum_huge(me):
    given = np.zeros(COUNT, "uint8")
    given[PLACES] = np.arange(1, 7) * (me.rank + 1)
    buffer = me.put(given)
    del given
    me.world.all_reduce(buffer)
    result = me.get(buffer)
    return result[PLACES].tolist(), np.count_nonzero(result)


@scenario(transports=("shm", "tcp", "peer"), at_once=1)
def test_more_than_2_31_elements_and_4_gib(cell):
    cell.reusable = False  # Allocators would keep the memory.
    cell.place(cell.layout[:2]).join()
    assert cell.run(sum_huge, timeout=600) == [([3, 6, 9, 12, 15, 18], 6)] * 2
