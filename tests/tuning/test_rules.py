import contextlib
import os
import random
import re
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

import accl
from accl.tune.probe import HOST, Case, Memory, Probe
from accl.tuning import COLLECTIVES, Rule, neighbours
from places import Place, assert_works, failure_of, world
from ranks import Ranks

sys.path.append(str(Path(__file__).parents[1] / "peers"))
import layouts

PLACEMENTS = {"one host": "aaa", "two hosts": "aab"}


@pytest.fixture(scope="module")
def placed():
    running = {}

    def get(hosts):
        if hosts in running and not running[hosts].sound:
            running.pop(hosts).close()
        if hosts not in running:
            env = {"NCCL_SOCKET_IFNAME": "lo", "ACCL_LOG": "info"}
            running[hosts] = Ranks(len(hosts), lambda rank: env | {"NCCL_HOSTID": hosts[rank]})
        return running[hosts]

    yield get
    for ranks in running.values():
        ranks.close()


def try_random_rules(comm, place, rounds, most_bytes):
    device = 0 if place.on_gpu else None
    if place.on_gpu:
        comm.attach_device(device)
    probe = Probe(comm, Memory(device, place.put) if device == 0 else HOST, most_bytes, 0)
    chance, names = random.Random(7), set()
    for collective in COLLECTIVES * rounds:
        most = most_bytes // comm.size // 4
        case = Case(
            collective, 4 * chance.choice([chance.randint(1, 5000), chance.randint(1, most)])
        )
        rule = Rule(
            collective,
            place.on_gpu,
            algorithm=chance.choice(probe.candidates(case)).algorithm,
            slice_bytes=chance.choice([None, 20000, 65536, 300001, 1 << 20, 1 << 30]),
            channels=chance.choice([None, 1, 2, 3, 5, 16, 64]),
            connections=chance.choice([None, 1, 3]),
        )
        probe.check(case, [rule])
        names.add(rule.algorithm)
    comm.set_rules([])
    return names


def random_rules_on_host(me):
    return try_random_rules(world(me), Place("cpu"), 8, 4 << 20)


@pytest.mark.parametrize("hosts", PLACEMENTS.values(), ids=PLACEMENTS)
def test_any_rule_gives_the_right_result(placed, hosts):
    assert len(placed(hosts).run(random_rules_on_host)[0]) >= 4


def each_algorithm_in_turn(me):
    comm, array = world(me), np.ones(1 << 16, "float32")
    candidates = comm.candidates("all_reduce", array.nbytes)
    for candidate in candidates:
        comm.set_rules([Rule(min_bytes=array.nbytes + 5, algorithm=candidate.algorithm)])
        comm.all_reduce(array)
    comm.all_reduce(array[1:])
    comm.set_rules([])
    return candidates


def test_a_rule_picks_the_algorithm_for_its_doublings(placed):
    outcomes = placed("aab").attempt(each_algorithm_in_turn)
    candidates = outcomes[0].value
    assert all(outcome.value == candidates for outcome in outcomes)
    assert candidates[0].algorithm.startswith("hybrid:") and candidates[0].uses_tcp
    assert sorted(one.seconds for one in candidates[1:]) == [one.seconds for one in candidates[1:]]
    used = re.findall(r"all_reduce from 262144 bytes uses (.*), by rule 0", outcomes[0].stderr)
    assert len(set(used)) == len({one.algorithm for one in candidates}) == len(candidates) > 6
    assert re.search(r"all_reduce from 131072 bytes uses hybrid [^\n]*[)t]\n", outcomes[0].stderr)


def switch_under_pending_calls(me):
    comm, pending = world(me), []
    for turn, candidate in enumerate(comm.candidates("all_reduce", 1 << 20)[:4] * 2):
        array = np.full(1 << 18, me.rank + turn, "float32")
        pending.append((array, comm.all_reduce(array, async_op=True)))
        comm.set_rules([Rule(algorithm=candidate.algorithm, slice_bytes=16384 << turn, channels=3)])
    comm.set_rules([])
    return [work.wait() and set(array.tolist()) for array, work in pending]


@pytest.mark.parametrize("hosts", PLACEMENTS.values(), ids=PLACEMENTS)
def test_pending_calls_keep_their_rules(placed, hosts):
    assert placed(hosts).run(switch_under_pending_calls) == [[{3 + 3 * n} for n in range(8)]] * 3


def disagree(me):
    comm, old = world(me), [Rule("broadcast", max_bytes=100, channels=2)]
    comm.set_rules(old)
    failure = failure_of(lambda: comm.set_rules([Rule(channels=3 if me.rank == 2 else 4)]))
    assert comm.rules() == old
    assert_works(comm, Place("cpu"))
    comm.set_rules([])
    return failure


def test_ranks_with_different_rules_get_an_error_and_go_on(placed):
    for kind, message, _ in placed("aab").run(disagree):
        assert kind is accl.MismatchError
        assert re.search(r"set_rules .*rank 2 \(host b.* other rules than rank 0", message)


BAD_RULES = {
    "slice_bytes is 100, but must be from 4096": Rule(slice_bytes=100),
    "channels cannot be 0": Rule(channels=0),
    "channels is 65": Rule(channels=65),
    "connections is 33": Rule(connections=33),
    "connections cannot be 4294967297": Rule(connections=2**32 + 1),
    "socket_buffer_bytes is 5": Rule(socket_buffer_bytes=5),
    "must be a 64-bit integer, not 1.5": Rule(min_bytes=1.5),
    "max_bytes only 3": Rule(min_bytes=4, max_bytes=3),
    '"rign" is not an algorithm': Rule(algorithm="rign"),
    "allreduce is not a collective": Rule("allreduce"),
    "that move data": Rule("barrier"),
    "takes no range": Rule("all_to_all", min_bytes=8),
    "no attribute 'collective'": "ring",
}


def pass_bad_rules(me):
    comm = world(me)
    failures = [failure_of(lambda rule=rule: comm.set_rules([rule])) for rule in BAD_RULES.values()]
    assert "at most 1024" in failure_of(lambda: comm.set_rules([Rule()] * 1025)).message
    assert "attach_device" in failure_of(lambda: comm.candidates("reduce", 8, cuda=True)).message
    assert_works(comm, Place("cpu"))
    return failures


def test_a_bad_rule_is_named(placed):
    for words, failure in zip(BAD_RULES, placed("aaa").run(pass_bad_rules)[1], strict=True):
        assert failure.kind is accl.InvalidArgumentError and words in failure.message


def skip_set_rules(me):
    with accl.Communicator.from_env(timeout=20) as comm:
        return failure_of(comm.barrier if me.rank == 1 else lambda: comm.set_rules([])).message


def test_a_rank_that_skips_set_rules_is_named(placed):
    for message in placed("aaa").run(skip_set_rules):
        assert re.search(r"rank 1 [^,]*, pid \d+\) called barrier", message)
        assert "called set_rules" in message


def sums_under_every_name(me, variables):
    everything = [one.algorithm for one in world(me).candidates("all_reduce", 1 << 16)]
    os.environ.update(variables)
    try:
        comm = accl.Communicator.from_env()
    finally:
        for name in variables:
            del os.environ[name]
    floats = np.random.default_rng(me.rank).standard_normal(1 << 14).astype("float32")
    results = set()
    with comm:
        for name in everything:
            comm.set_rules([Rule(algorithm=name, slice_bytes=8192)])
            total, mean = floats.copy(), np.full(5000, 127, "int8")
            comm.all_reduce(total)
            comm.all_reduce(mean, "avg")
            assert set(mean.tolist()) == {127}
            results.add(total.tobytes())
        return len(results), [one.algorithm for one in comm.candidates("all_reduce", 1 << 16)]


def test_rules_stay_within_the_settings_and_keep_integer_averages_exact(placed):
    ranks = placed("aab")
    assert ranks.run(sums_under_every_name, {})[0][0] > 1
    assert ranks.run(sums_under_every_name, {"ACCL_DETERMINISTIC": "1"})[0][0] == 1
    assert ranks.run(sums_under_every_name, {"ACCL_ALGO": "ring"})[0][1] == ["flat:ring"]


def staging_touched(me):
    def mebibytes():
        return int(re.search(r"RssShmem:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    comm, array, grown = world(me), np.zeros(4 << 20, "float32"), []
    for slice_bytes, channels in ((1 << 19, 1), (4 << 20, 1), (1 << 19, 16)):
        comm.set_rules([Rule(algorithm="direct", slice_bytes=slice_bytes, channels=channels)])
        before = mebibytes()
        comm.all_reduce(array)
        grown.append(mebibytes() - before)
    return grown


def test_slices_and_channels_decide_how_much_staging_a_call_uses():
    with Ranks(2) as ranks:
        one_small, one_large, many_small = ranks.run(staging_touched)[0]
    assert one_small < 1.5 and one_large > 3 and many_small > 5


def compress_under_every_name(me):
    comm, errors = world(me), []
    values = np.random.default_rng(1).uniform(1, 2, 300_001).astype("float32")
    for turn, candidate in enumerate(comm.candidates("all_reduce", values.nbytes)):
        rule = Rule(algorithm=candidate.algorithm, slice_bytes=9000 << turn, channels=1 + turn)
        comm.set_rules([rule])
        total = values.copy()
        comm.all_reduce(total, compression=("bf16", "fp16")[turn % 2])
        errors.append(float(abs(total / (3 * values) - 1).max()))
    comm.set_rules([])
    return errors


def test_no_rule_breaks_compression_or_turns_it_off(placed):
    assert all(1e-5 < error < 0.02 for error in placed("aab").run(compress_under_every_name)[0])


def data_sockets():
    """The send buffer of each TCP connection that this process has."""
    sizes = []
    for number in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError), socket.fromfd(int(number.name), 0, 0) as one:
            if one.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP:
                sizes.append(one.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF))
    return sizes


def turn_tcp_knobs(me):
    comm, array = world(me), np.zeros(1 << 19, "float32")
    seen = []
    for knobs in ({"connections": 5}, {"connections": 7}, {"socket_buffer_bytes": 50_000}, {}):
        comm.set_rules([Rule(**knobs)])
        for _ in range(8):
            comm.all_reduce(array)
        seen.append(data_sockets())
    return seen


def test_connections_and_socket_buffers_follow_the_rule():
    with Ranks(2, {"NCCL_SOCKET_IFNAME": "lo", "ACCL_TRANSPORT": "tcp"}) as ranks:
        five, seven, sized, restored = ranks.run(turn_tcp_knobs)[0]
    assert len(seven) - len(five) == 2 * 2  # Each end opens its own.
    # The kernel doubles what it is asked for.
    assert 100_000 not in seven and 100_000 in sized and 100_000 not in restored


def try_neighbours(me):
    comm = world(me)
    steps = neighbours(Rule(), comm.candidates("all_reduce", 1 << 22))
    comm.set_rules(steps)
    kept = comm.rules()
    comm.set_rules([])
    return steps, kept


def test_neighbours_are_valid_and_turn_every_knob(placed):
    steps, kept = placed("aab").run(try_neighbours)[0]
    assert kept == steps
    for knob in ("algorithm", "slice_bytes", "channels", "connections", "socket_buffer_bytes"):
        assert any(getattr(step, knob) for step in steps), knob


def random_rules_and_a_graph(comm, place):
    # Allocating waits for siblings' kernels, so this thread's pool gets its memory first.
    place.cupy.empty(256 << 20, "uint8")
    comm.barrier()
    names = try_random_rules(comm, place, 3, 12 << 20)
    stream, array = place.cupy.cuda.get_current_stream(), place.full(1 << 20, 1)
    comm.set_rules([Rule(cuda=True, slice_bytes=1 << 18, channels=2)])
    stream.begin_capture()
    comm.all_reduce(array)
    graph = stream.end_capture()
    for turn, candidate in enumerate((comm.candidates("all_reduce", 4 << 20, True) * 3)[:3]):
        comm.set_rules([Rule(cuda=True, algorithm=candidate.algorithm, channels=5 + turn)])
        graph.launch(stream)
        comm.all_reduce(array)
    place.check(array, np.full(1 << 20, comm.size**6, "float32"))
    return names, comm.cluster_shape(0)["gpus"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "links"),
    [
        ("2 threads", "1 x NVLink island of 2"),
        ("threads on a mesh", "1 x NVLink island of 4"),
        ("threads on bridged pairs", "2 x NVLink island of 2"),
        ("threads without peer access", "no peer access"),
        ("time-sliced processes", "island of 2"),
        ("processes on two hosts", "no peer access"),
    ],
)
def test_any_rule_is_right_on_a_gpu_and_leaves_graphs_alone(name, links, tmp_path):
    layout = layouts.LAYOUTS[name]
    with layouts.start(layout, tmp_path) as ranks:
        results = ranks.run(
            layouts.on_each_rank, layout.threads, "cuda", random_rules_and_a_graph, timeout=60
        )
    names, gpus = results[0][0]
    assert names and links in gpus and "NVIDIA" in gpus
