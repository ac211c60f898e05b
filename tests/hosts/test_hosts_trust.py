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
    del os.environ["ACCL_SECRET"]
    os.environ[name] = str(value)


@pytest.mark.parametrize("wrong", ["another secret of full length", ""], ids=["other", "none"])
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
    for failure in ranks_on(plain, [0, 0], ACCL_SECRET=[SECRET, ""]).run(fail_to_join):
        assert failure.kind is accl.MismatchError
        assert failure.message.count("has a secret, unlike rank 1") == 1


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
