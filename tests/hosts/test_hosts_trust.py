"""What a job's secret does between hosts, as seen on the wire."""

import contextlib
import os
import socket
import struct
import threading
import time

import numpy as np
import pytest

import accl
import lifetime_cases as cases
from failure_cases import assert_all_ok
from places import failure_of, world
from placing import PROMPTLY

SECRET = "c0ffee00c0ffee01c0ffee02c0ffee03"
WORDS = b"a tensor's contents "
ETH_P_ALL, SO_RCVBUFFORCE = 3, 33


def start_recording(me):
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL))
    tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
    tap.bind(("eth0", 0))
    tap.setblocking(False)
    me.state["tap"] = tap


def stop_recording(me):
    packets = []
    with me.state.pop("tap") as tap, contextlib.suppress(BlockingIOError):
        while True:
            packets.append(tap.recv(1 << 17))
    return b"".join(packets)


def broadcast_words(me, id):
    with accl.Communicator(id, me.rank, me.size) as comm:
        for repeats in (1, 60_000):
            wanted = np.frombuffer(WORDS * repeats, np.uint8)
            array = wanted.copy() if me.rank == 0 else np.zeros_like(wanted)
            comm.broadcast(array)
            assert np.array_equal(array, wanted)


@pytest.mark.parametrize(
    ("env", "is_encrypted"),
    [
        ({}, False),
        ({"ACCL_SECRET": SECRET}, True),
        ({"ACCL_SECRET": SECRET, "ACCL_ENCRYPT": "0"}, False),
        ({"ACCL_ENCRYPT": ["1", "0"]}, True),
        ({"ACCL_ENCRYPT": ["0", "1"]}, True),
    ],
    ids=["default", "secret", "secret in the clear", "sender's wish", "receiver's wish"],
)
def test_what_an_eavesdropper_sees(ranks_on, plain, env, is_encrypted):
    ranks = ranks_on(plain, [0, 1], ACCL_LOSSLESS="0", **env)
    ranks.run(start_recording, on=[1])
    (id,) = ranks.run(cases.make_id, on=[0])
    ranks.run(broadcast_words, id, timeout=PROMPTLY)
    (wire,) = ranks.run(stop_recording, on=[1])
    assert len(wire) > 60_000 * len(WORDS)
    assert (WORDS not in wire) == is_encrypted
    assert SECRET.encode() not in wire
    assert id[5:13] not in wire  # Half of its token.


def fail_to_join(me, timeout=None):
    return failure_of(lambda: accl.Communicator.from_env(timeout=timeout))


def set_secret(me, name, value):
    os.environ.pop("ACCL_SECRET", None)
    os.environ[name] = str(value)


@pytest.mark.parametrize("wrong", ["another secret of full length", None], ids=["other", "none"])
def test_a_wrong_secret_is_told_so_and_harms_nobody(ranks_on, plain, tmp_path, wrong):
    ranks = ranks_on(plain, [0, 1], ACCL_SECRET=[SECRET, wrong])
    (id,) = ranks.run(cases.make_id, on=[0])
    ranks.start(broadcast_words, id, on=[0])
    (outcome,) = ranks.attempt(broadcast_words, id, on=[1], timeout=PROMPTLY)
    assert outcome.error_type == "MismatchError", outcome
    assert "rank 0 has refused this rank" in outcome.error
    assert "the same ACCL_SECRET" in outcome.error
    assert SECRET not in str(outcome)
    (tmp_path / "secret").write_text(SECRET + "\r\n")
    ranks.run(set_secret, "ACCL_SECRET_FILE", tmp_path / "secret", on=[1])
    ranks.start(broadcast_words, id, on=[1])
    assert_all_ok(ranks.collect(timeout=PROMPTLY))


def test_a_timeout_mentions_who_was_refused(ranks_on, plain):
    ranks = ranks_on(plain, [0, 1], ACCL_SECRET=[SECRET, SECRET[::-1]])
    waited, refused = ranks.run(fail_to_join, 1)
    assert refused.kind is accl.MismatchError
    assert "rank 1 did not join; a caller at 198.18.0.2 was refused" in waited.message


def test_ranks_of_one_host_compare_their_secrets(ranks_on, plain):
    for failure in ranks_on(plain, [0, 0], ACCL_SECRET=[SECRET, None]).run(fail_to_join):
        assert failure.kind is accl.MismatchError
        assert failure.message.count("has a secret, unlike rank 1") == 1


def test_a_rank_with_a_bad_wish_tells_other_hosts(ranks_on, plain):
    ranks = ranks_on(plain, [0, 1], ACCL_SECRET=SECRET, ACCL_ENCRYPT=["auto", "yes"])
    for failure in ranks.run(fail_to_join, timeout=PROMPTLY):
        assert "ACCL_ENCRYPT=yes is not valid" in failure.message


def test_a_rank_0_with_an_empty_secret_tells_its_own_host_and_refuses_others(ranks_on, plain):
    ranks = ranks_on(plain, [0, 0, 1], ACCL_SECRET=["", SECRET, SECRET])
    *near, far = ranks.run(fail_to_join, 2, timeout=PROMPTLY)
    assert all("ACCL_SECRET is set but empty" in failure.message for failure in near)
    assert far.kind is accl.MismatchError


def start_and_lose_the_secret(me, name):
    world(me).barrier()
    if name == "ACCL_SECRET":
        del os.environ[name]
    else:
        os.environ[name] += ".deleted"


def shrink_split_and_grow(me, id):
    words = np.frombuffer(WORDS, np.uint8).copy()
    with contextlib.ExitStack() as stack:
        if me.rank == 2:
            comm = stack.enter_context(accl.Communicator.join(id))
        else:
            shrunk = stack.enter_context(world(me).shrink(exclude=[2]))
            shrunk.broadcast(words)
            part = stack.enter_context(shrunk.split(0))
            part.broadcast(words)
            comm = stack.enter_context(part.grow(1, id))
        comm.broadcast(words)
        comm.barrier()


@pytest.mark.parametrize("name", ["ACCL_SECRET", "ACCL_SECRET_FILE"])
def test_a_group_hands_its_secret_down(ranks_on, plain, tmp_path, name):
    (tmp_path / "key").write_text(SECRET)
    value = SECRET if name == "ACCL_SECRET" else str(tmp_path / "key")
    ranks = ranks_on(plain, [0, 1, 1], **{name: value})
    ranks.run(start_and_lose_the_secret, name, timeout=PROMPTLY)
    (id,) = ranks.run(cases.make_id, on=[0])
    ranks.run(set_secret, name, value, on=[2])
    ranks.run(start_recording, on=[1])
    ranks.run(shrink_split_and_grow, id, timeout=PROMPTLY)
    assert WORDS not in ranks.run(stop_recording, on=[1])[0]


def test_a_new_group_keeps_the_secret_of_one_that_is_open(ranks_on, plain):
    ranks = ranks_on(plain, [0, 1], ACCL_SECRET=SECRET, ACCL_LOSSLESS="0")
    ranks.run(start_and_lose_the_secret, "ACCL_SECRET", timeout=PROMPTLY)
    ranks.run(start_recording, on=[1])
    (id,) = ranks.run(cases.make_id, on=[0])
    ranks.run(broadcast_words, id, timeout=PROMPTLY)
    assert WORDS not in ranks.run(stop_recording, on=[1])[0]


def start_a_second_group_with_a_secret(me):
    world(me).barrier()
    os.environ["ACCL_SECRET"] = SECRET
    with accl.Communicator.from_env() as comm:
        comm.all_reduce(np.frombuffer(WORDS * (1 - me.rank) or bytes(len(WORDS)), np.uint8).copy())


def test_a_group_with_a_secret_takes_no_earlier_groups_clear_links(ranks_on, plain):
    ranks = ranks_on(plain, [0, 1])
    ranks.run(start_recording, on=[1])
    ranks.run(start_a_second_group_with_a_secret, timeout=PROMPTLY)
    assert WORDS[:8] not in ranks.run(stop_recording, on=[1])[0]


def make_id_as_another_rank(me):
    return accl._core.as_another_ranks(accl.unique_id())


def join_with_odd_sizes(me, id):
    size = 3 if me.rank else 4
    return failure_of(lambda: accl.Communicator(id, me.rank, size, timeout=PROMPTLY))


def test_a_rendezvous_at_another_rank_is_not_taken_for_rank_0s(ranks_on, plain):
    ranks = ranks_on(plain, [0, 1, 0])
    (id,) = ranks.run(make_id_as_another_rank, on=[1])
    ranks.start(join_with_odd_sizes, id, on=[1])
    started = time.monotonic()
    assert "world size" in ranks.run(join_with_odd_sizes, id, on=[0])[0].message
    assert_all_ok(ranks.collect([1], PROMPTLY))
    assert time.monotonic() - started > 1  # It stayed for the rank that had yet to come.
    (late,) = ranks.run(join_with_odd_sizes, id, on=[2])
    assert "cannot reach the process that made the id" in late.message


def call_as_protocol_7(me, id):
    """It sent the token itself, and after a welcome read a record with a roster or an error."""
    (port,) = struct.unpack_from("<H", id, 21)
    with socket.create_connection(("198.18.0.1", port), PROMPTLY) as line:
        line.sendall(id[5:21] + struct.pack("<QII", 5, 7, 0))
        answer = line.makefile("rb").read()
    welcome, size, kind = struct.unpack_from("<BII", answer)
    assert (welcome, size, kind) == (0xAC, len(answer) - 5, 1)
    return answer


def test_an_older_rank_and_rank_0_both_learn_of_the_versions(ranks_on, plain):
    ranks = ranks_on(plain, [0, 1])
    (id,) = ranks.run(cases.make_id, on=[0])
    ranks.start(cases.join_by_id, id, on=[0])
    assert b"older ACCL (protocol 7)" in ranks.run(call_as_protocol_7, id, on=[1])[0]
    (outcome,) = ranks.collect([0], PROMPTLY)
    assert outcome.error_type == "MismatchError"
    assert "198.18.0.2 runs an older ACCL (protocol 7)" in outcome.error


def hang_up_as_protocol_7(me):
    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as line:
                    line.recv(32)

    with socket.create_server(("198.18.0.1", 29501)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        time.sleep(1.5)
        listener.shutdown(socket.SHUT_RDWR)


def test_an_older_rank_0_is_suspected(ranks_on, plain):
    ranks = ranks_on(plain, [0, 1])
    ranks.start(hang_up_as_protocol_7, on=[0])
    assert "an ACCL older than protocol 8" in ranks.run(fail_to_join, 1, on=[1])[0].message
    assert_all_ok(ranks.collect([0], PROMPTLY))
