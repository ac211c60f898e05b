"""Each row of the porting table, through mpi4py and through ACCL. Run it on three ranks."""

import operator

import numpy as np
from mpi4py import MPI

import accl

mpi = MPI.COMM_WORLD
comm = accl.Communicator.from_mpi(mpi, timeout=60)
rank, size = comm.rank, comm.size
after, before = (rank + 1) % size, (rank - 1) % size
same = np.testing.assert_equal


def same_output(blank, theirs, ours):
    theirs(wanted := blank.copy())
    ours(got := blank.copy())
    same(got, wanted)


def objects():
    value, values = {"rank": rank, "text": "x" * rank}, [(rank, r) for r in range(size)]
    same(comm.broadcast_object(value, 1), mpi.bcast(value, 1))
    same(comm.gather_object(value, 2), mpi.gather(value, 2))
    same(comm.scatter_object(values, 1), mpi.scatter(values, 1))
    same(comm.all_gather_object(value), mpi.allgather(value))
    same(comm.all_to_all_object(values), mpi.alltoall(values))
    same(comm.sendrecv_object(value, after), mpi.sendrecv(value, after))
    ops = {"sum": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX, "bxor": MPI.BXOR}
    for name, op in ops.items():
        for scalar in (rank + 2, rank == 1, 3**50 + rank):
            same(comm.all_reduce(scalar, name), mpi.allreduce(scalar, op))
            same(comm.reduce(scalar, 1, name), mpi.reduce(scalar, op, 1))
            same(comm.scan(scalar, name), mpi.scan(scalar, op))
            same(comm.exscan(scalar, name), mpi.exscan(scalar, op))
    same(comm.all_reduce_object([rank]), mpi.allreduce([rank]))
    same(comm.scan_object(str(rank), operator.concat), mpi.scan(str(rank), operator.concat))
    located = (rank % 2, rank)
    same(comm.all_reduce_object(located, "min"), mpi.allreduce(located, MPI.MINLOC))


def arrays():
    whole = np.arange(22.0).reshape(11, 2) + rank
    parts = np.array_split(whole, size)
    mine, rows, counts = parts[rank], [len(p) for p in parts], [p.size for p in parts]
    same_output(
        whole,
        lambda out: mpi.Gatherv(mine, [out, counts], 1),
        lambda out: comm.gather(mine, np.array_split(out, size), 1),
    )
    same_output(
        whole,
        lambda out: mpi.Allgatherv(mine, [out, counts]),
        lambda out: comm.all_gather(mine, out, splits=rows),
    )
    same_output(
        mine,
        lambda out: mpi.Scatterv([whole, counts], out, 2),
        lambda out: comm.scatter(parts if rank == 2 else None, out, 2),
    )
    same_output(
        mine,
        lambda out: mpi.Reduce_scatter(whole, out, counts),
        lambda out: comm.reduce_scatter(whole, out, splits=rows),
    )
    same_output(whole, lambda out: mpi.Scan(MPI.IN_PLACE, out), comm.scan)
    same_output(
        np.zeros_like(whole),
        lambda out: mpi.Exscan(whole, out, MPI.MAX),
        lambda out: comm.exscan(whole, "max", out),
    )


def messages():
    def facts(status):
        return status.Get_source(), status.Get_tag(), status.Get_count(MPI.DOUBLE)

    message, theirs, ours = np.arange(3.0 + rank), MPI.Status(), accl.Status()
    requests = [mpi.Isend(message, after, tag) for tag in (8, 4)]
    works = [comm.send(message, after, tag, async_op=True) for tag in (8, 4)]
    mpi.Probe(status=theirs)
    probed = comm.probe()
    same((probed.source, probed.tag, probed.count), facts(theirs))
    same(comm.iprobe(before, 5) is not None, mpi.Iprobe(before, 5))
    for _ in range(2):
        same_output(
            np.full(9, -1.0),
            lambda out: mpi.Recv(out, status=theirs),
            lambda out: comm.recv(out, tag=None, partial=True, status=ours),
        )
        same((ours.source, ours.tag, ours.count), facts(theirs))
    same(
        sorted(iter(lambda: accl.wait_any(works), None)),
        sorted(iter(lambda: MPI.Request.Waitany(requests), MPI.UNDEFINED)),
    )
    request, work = mpi.Irecv(message, tag=1), comm.recv(message, tag=1, async_op=True)
    same(work.wait(0), request.Test())
    request.Cancel()
    request.Wait(theirs)
    same(work.cancel(), theirs.Is_cancelled())


def groups():
    with comm.split_by_host(-rank) as local:
        shared = mpi.Split_type(MPI.COMM_TYPE_SHARED, -rank)
        same((local.rank, local.size), (shared.Get_rank(), shared.Get_size()))


for compare in (objects, arrays, messages, groups):
    compare()
    comm.barrier()
comm.close()
print("alike", end="")
