"""A rank that cannot start tells the others at once, and start-up leaves nothing open."""

import contextlib
import os
import resource
import signal
import socket
from pathlib import Path

import numpy as np
import pytest

import accl
import accl.topo
from places import Place, assert_works, failure_of
from ranks import Ranks

LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo"}
PROMPTLY = 30  # Seconds. The groups' timeout is 600.


@contextlib.contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def descriptors_left(count):
    with limited(resource.RLIMIT_NOFILE, 256):
        held = []
        with contextlib.suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(held.pop())
        try:
            yield
        finally:
            for number in held:
                os.close(number)


def make_id(me):
    return accl.unique_id()


def join(me, id=None):
    return accl.Communicator(id, me.rank, me.size) if id else accl.Communicator.from_env()


def join_with_setting(me, culprit, name, value, id=None):
    with pytest.MonkeyPatch.context() as patch:
        if me.rank == culprit:
            patch.setenv(name, value)
        return failure_of(lambda: join(me, id))


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("by_id", [False, True], ids=["from_env", "by id"])
@pytest.mark.parametrize("name", ["ACCL_ALGO", "ACCL_LOG", "ACCL_MACHINE", "ACCL_TOPO_FILE"])
def test_one_ranks_bad_setting_reaches_all(shared_ranks, culprit, by_id, name):
    ranks = shared_ranks(3, **LOOPBACK)
    id = ranks.run(make_id, on=[0]) if by_id else []
    failures = ranks.run(join_with_setting, culprit, name, "nonsense", *id, timeout=PROMPTLY)
    for rank, failure in enumerate(failures):
        assert failure.kind is accl.InvalidArgumentError, failure
        assert name in failure.message
        assert rank == culprit or f"rank {culprit} (" in failure.message


def join_with_small_files(me):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # As in any program but Python.
    with limited(resource.RLIMIT_FSIZE, 1000 * 1024) if me.rank == 1 else contextlib.nullcontext():
        return failure_of(lambda: join(me))


def test_a_limit_on_file_size_is_named(shared_ranks):
    failures = shared_ranks(3, **LOOPBACK).run(join_with_small_files, timeout=PROMPTLY)
    assert all("ulimit -f" in failure.message for failure in failures), failures
    assert "rank 1 (" in failures[0].message


def use(comm):
    with comm:
        comm.all_to_all(np.zeros(comm.size), np.zeros(comm.size))
        comm.barrier()


def run_short(me, culprit, case, free=0):
    """Returns the error's text, or None if that many descriptors were enough."""
    with contextlib.ExitStack() as stack:
        if case == "link":
            stack.enter_context(pytest.MonkeyPatch.context()).setenv("ACCL_TRANSPORT", "tcp")
        accl.topo.core_setting()
        world = None if case == "first" else stack.enter_context(join(me))
        if me.rank == culprit:
            stack.enter_context(descriptors_left(free))
        try:
            use(world if case == "link" else world.split(0) if case == "split" else join(me))
        except accl.Error as error:
            return str(error)
    return None


def assert_lack_is_named(messages, culprit):
    for rank, message in enumerate(messages):
        assert "Too many open files" in message, messages
        assert rank == culprit or f"rank {culprit} (" in message, messages


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("case", ["split", "second", "link"])
def test_a_rank_with_no_free_descriptor_is_named(shared_ranks, case, culprit):
    ranks = shared_ranks(3, **LOOPBACK)
    assert_lack_is_named(ranks.run(run_short, culprit, case, timeout=PROMPTLY), culprit)


@pytest.mark.parametrize("culprit", [0, 1])
def test_running_out_at_any_step_of_start_up_is_named(shared_ranks, culprit):
    ranks = shared_ranks(3, **LOOPBACK)
    for free in range(8, 60):
        messages = ranks.run(run_short, culprit, "first", free, timeout=PROMPTLY)
        if not any(messages):
            break
        assert_lack_is_named(messages, culprit)
    assert 8 < free < 59


def leave_ids_unused(me):
    def usage():
        return [len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd")]

    first = accl.unique_id()
    before = usage()
    ids = [accl.unique_id() for _ in range(500)]
    assert usage() == before
    for id in (first, ids[250]):
        with accl.Communicator(id, 0, 1) as comm:
            assert_works(comm, Place("cpu"))


def test_unused_ids_pile_up_nothing():
    with Ranks(1, LOOPBACK) as ranks:
        ranks.run(leave_ids_unused)


NOBODY = 65534


@contextlib.contextmanager
def as_another_user():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


def own_unix_listeners(me):
    """Their names and types, with a meeting and a group open."""
    me.state["comm"] = accl.Communicator(accl.unique_id(), 0, 1)
    me.state["id"] = accl.unique_id()
    mine = {os.path.realpath(link).rpartition(":")[2] for link in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    ours = [row for row in rows if f"[{row[6]}]" in mine and row[-1].startswith("@accl-")]
    return me.state["id"], {("\0" + row[-1][1:], int(row[4], 16)) for row in ours}


def call_as_another_user(me, listeners):
    for name, kind in listeners:
        with as_another_user(), socket.socket(socket.AF_UNIX, kind) as caller:
            caller.connect(name)
            caller.settimeout(5)  # One that is merely silent is given 10 s or more.
            assert caller.recv(1) == b""


def join_an_impostor(me, id, name):
    with socket.socket(socket.AF_UNIX) as impostor:
        with as_another_user():
            impostor.bind(name)
            impostor.listen(1000)
        failure = failure_of(lambda: accl.Communicator(id, 1, 2, timeout=0.3))
        with impostor.accept()[0] as caller:
            assert caller.recv(100) == b"", "it was told the token"
    return failure


def test_unix_sockets_refuse_another_user_both_ways():
    if os.geteuid() != 0:
        pytest.skip("needs root, to act as another user")
    with Ranks(2, LOOPBACK) as ranks:
        ((id, listeners),) = ranks.run(own_unix_listeners, on=[0])
        assert {kind for _, kind in listeners} == {socket.SOCK_STREAM, socket.SOCK_SEQPACKET}
        ranks.run(call_as_another_user, listeners, on=[1])
        ranks.replace(0)
        streams = (name for name, kind in listeners if kind == socket.SOCK_STREAM)
        (name,) = (name for name in streams if "-acc170b0" not in name)  # That is for `accl top`.
        (failure,) = ranks.run(join_an_impostor, id, name, on=[1])
        assert "cannot reach rank 0" in failure.message
