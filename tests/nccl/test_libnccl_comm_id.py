"""With NCCL_COMM_ID, ranks meet at an address and pass no id round."""

import os

import pytest
from libnccl import WITHOUT_GPUS, NcclError, call, init_rank, total, unique_id

from ranks import Ranks, free_port


def meet_again_and_again(me):
    comms = [init_rank(me.size, unique_id(), me.rank) for _ in range(3)]
    if me.rank != 2:
        assert total(init_rank(2, unique_id(), me.rank), 1) == 2
    assert [total(comm, me.rank + place) for place, comm in enumerate(comms)] == [3, 6, 9]
    for comm in comms:
        call("CommDestroy", comm)
    os.environ["NCCL_COMM_ID"] = "no port"
    with pytest.raises(NcclError, match=r"NCCL_COMM_ID: .*HOST:PORT"):
        unique_id()


def test_each_rank_gets_the_id_by_itself():
    address = {"NCCL_COMM_ID": f"127.0.0.1:{free_port()}", "NCCL_SOCKET_IFNAME": "lo"}
    with Ranks(3, {**WITHOUT_GPUS, **address}) as ranks:
        ranks.run(meet_again_and_again, timeout=60)
