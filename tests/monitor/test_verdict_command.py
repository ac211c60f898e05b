"""`accl verdict` on records that are made up, damaged or of several jobs."""

import json
import random

import pytest

from release_files import SAMPLES
from watching import command


def record(rank, size=4, begun=5, last=None, group="1f", time=1000.0, **fields):
    """`last` is what differs in the rank's last operation from a finished all_reduce."""
    facts = {"id": group, "name": "dp", "rank": rank, "size": size, "closed": False}
    facts |= {"begun": {"host": begun, "cuda": 0}, "members": [], **fields}
    call = {"group": group, "began": time - 30, "ended": time - 29, "operation": "all_reduce"}
    call |= {"memory": "host", "state": "done", "count": 8, "dtype": "float32", "number": begun}
    head = {"format": "accl-record", "version": 1, "time": time, "host": "b", "pid": 100 + rank}
    return head | {"groups": [facts], "operations": [call | (last or {})]}


RUNNING = {"state": "running", "ended": None}


@pytest.fixture
def verdict(tmp_path, capsys):
    def run(*records):
        for number, one in enumerate(records):
            data = one if isinstance(one, bytes) else json.dumps(one).encode()
            (tmp_path / f"rank{number}.record.json").write_bytes(data)
        return command(capsys, "verdict", tmp_path)

    return run


def test_version_1_stays_readable(capsys):
    status, out, err = command(capsys, "verdict", SAMPLES / "dumps")
    assert (status, err) == (0, "")
    assert out.startswith('rank 1 (host a, pid 2105) did not make all_reduce #2 in group "world"')
    assert 'group "world"' in out and "with records of 2 of its 2 ranks" in out
    assert "behind, has not begun all_reduce #2 (last: all_reduce #1); now in no call" in out


def test_a_thousand_ranks_make_a_few_lines(verdict):
    records = [record(rank, 1000, 6, RUNNING) for rank in range(1000) if rank not in (17, 600, 601)]
    _, out, _ = verdict(*records, record(17, 1000))
    assert out.splitlines()[:2] == [
        'rank 17 (host b, pid 117) did not make all_reduce #6 in group "dp"',
        "  997 other ranks waited, for up to 30.0 s",
    ]
    assert out.splitlines()[4:] == [
        "  ranks 600-601: left no record (dead, frozen, cut off, gone, or on another disk)",
        "  rank 17 (host b, pid 117): behind, has not begun all_reduce #6 (last: all_reduce #5); "
        "now in no call",
        "  ranks 0-16, 18-599, 602-999: waiting in all_reduce #6 for up to 30.0 s",
    ]


def test_calls_that_differ_and_an_old_record_are_told(verdict):
    odd = record(2, last=RUNNING | {"count": 9})
    _, out, _ = verdict(record(0, last=RUNNING), record(1, last=RUNNING), odd, record(3, time=500))
    assert "rank 3 (host b, pid 103): left only an earlier record" in out
    assert "rank 2 (host b, pid 102): made all_reduce #5 with count 9, dtype float32\n" in out
    assert "ranks 0-1: made all_reduce #5 with count 8" in out and "behind" not in out
    assert out.startswith("rank 2 (host b, pid 102) passed 9 elements to all_reduce #5 in group")


def waits_in_6(rank, clock):
    """Its fifth call ended 29 s ago, and it has waited in the sixth for 20 s."""
    one = record(rank, 3, time=clock)
    one["groups"][0]["begun"]["host"] = 6
    one["operations"].append(one["operations"][0] | RUNNING | {"number": 6, "began": clock - 20})
    return one


@pytest.mark.parametrize("skew", [-600, 600])
def test_clocks_that_differ_change_nothing(verdict, skew):
    def undated(*records):
        return [line for line in verdict(*records)[1].splitlines() if "with records of" not in line]

    alike = undated(waits_in_6(0, 1000), waits_in_6(1, 1000), record(2, 3))
    assert alike[0].startswith("rank 2 (host b, pid 102) did not make") and len(alike) == 5
    for clocks in ([1000 + skew, 1000, 1000], [1000, 1000, 1000 + skew]):
        records = waits_in_6(0, clocks[0]), waits_in_6(1, clocks[1]), record(2, 3, time=clocks[2])
        assert undated(*records) == alike


def test_an_old_record_is_old_by_a_fast_clock_too(verdict):
    _, out, _ = verdict(waits_in_6(0, 1000), waits_in_6(1, 1000), record(2, 3, 2, time=5000))
    assert "rank 2 (host b, pid 102): left only an earlier record" in out
    assert "ranks 0-1: waiting in all_reduce #6" in out


@pytest.mark.parametrize("call", [{}, {"operation": "send", "number": None, "peer": 1, "tag": 7}])
def test_a_rank_that_wrote_a_moment_before_a_call_began_is_not_behind(verdict, call):
    moving = record(0, 2, 105, RUNNING | call | {"began": 999.999})
    assert "behind" not in verdict(moving, record(1, 2, 100, time=999.96))[1]
    assert "behind" in verdict(moving, record(1, 2, 104, time=1000.5))[1]


def test_what_a_rank_was_told_makes_up_for_records_on_other_disks(verdict):
    _, out, _ = verdict(record(0, 2, last=RUNNING, verdict="rank 1: gave no answer"))
    assert out.endswith("  when rank 0 asked the others:\n    rank 1: gave no answer\n")


def test_a_receive_names_its_sender(verdict):
    receive = RUNNING | {"operation": "receive", "number": None, "peer": 1, "tag": 7}
    _, out, _ = verdict(record(0, 2, last=receive), record(1, 2))
    assert "rank 1 (host b, pid 101): behind, has posted no send or receive" in out
    assert "waiting in receive from rank 1 with tag 7" in out


def test_restarts_are_kept_apart_and_names_cannot_steer_the_terminal(verdict):
    failed = record(0, 2, error="boom", name="\x1b[2Jdp")
    _, out, _ = verdict(failed, *(record(rank, 2, group="2e", time=2000) for rank in (0, 1)))
    assert out.startswith('group "?[2Jdp"') and "failed with: boom" in out
    assert out.endswith("in 1 other run, no rank waits\n")


def program(rank, calls, groups, **fields):
    """A record of version 2. `calls` are (group, line, count), and the last one is running."""
    head = {"format": "accl-record", "version": 2, "time": 1000.0, "host": "b", "pid": 100 + rank}
    head |= {"rank": rank, "process": str(rank), "clock": "1", "groups": [], "operations": []}
    head["sites"] = {str(line): f"job.py:{line} in step" for _, line, _ in calls}
    for name, ranks in groups.items():
        own = [(order, call) for order, call in enumerate(calls) if call[0] == name]
        facts = {"id": f"{name}{ranks}", "name": name, "rank": ranks.index(rank), "closed": False}
        facts |= {"size": len(ranks), "global_ranks": ranks, "members": []}
        head["groups"].append(facts | {"begun": {"host": len(own), "cuda": 0}})
        for number, (order, (_, line, count)) in enumerate(own, 1):
            call = {"group": facts["id"], "operation": "all_reduce", "memory": "host"}
            call |= {"number": number, "count": count, "site": str(line), "state": "done"}
            # The order wraps round in the middle.
            call |= {"order": (order - 2) % 2**24, "began": 900 + order, "ended": 900.5 + order}
            head["operations"].append(call | (RUNNING if order == len(calls) - 1 else {}))
    return head | fields


def test_in_a_pair_the_other_pairs_show_who_is_wrong_from_the_first_call_on(verdict):
    def mesh(rank, *calls):
        return program(rank, calls, {"world": [0, 1, 2, 3], "tp": [rank & 2, rank | 1]})

    pair = mesh(2, ("tp", 7, 4)), mesh(3, ("tp", 7, 5))
    unsure = verdict(*pair)[1].splitlines()
    assert unsure[0].startswith("ranks 2-3 disagree about") and "5 elements" in "".join(unsure[1:3])
    others = (mesh(rank, ("tp", 7, 4), ("world", 8, 1)) for rank in (0, 1))
    assert verdict(*pair, *others)[1].splitlines()[:2] == [
        'rank 3 (host b, pid 103) passed 5 elements to all_reduce #1 in group "tp", where the rest '
        "passed 4 elements",
        "  at job.py:7 in step",
    ]


@pytest.mark.parametrize("skipper", [0, 1])
def test_a_skipped_turn_of_a_loop_is_told_from_the_wait_that_it_causes(verdict, skipper):
    step = [("tp", 7, 4)] * 3 + [("world", 8, 1)]
    groups = {"world": [0, 1], "tp": [0, 1]}
    records = (
        program(1 - skipper, step + step[:3], groups),
        program(skipper, step + step[1:], groups),
    )
    assert verdict(*records)[1].splitlines()[:3] == [
        f'rank {skipper} (host b, pid 10{skipper}) skipped its all_reduce in group "tp", and is at '
        "a different line from the rest",
        "  the call that was due is at job.py:7 in step",
        '  it went on to all_reduce #2 in group "world" at job.py:8 in step',
    ]


@pytest.mark.parametrize(
    ("name", "odd", "usual"),
    [("barrier", "", ""), ("all_reduce", " with 4 elements", " with 1 element")],
)
def test_arguments_are_compared_only_between_calls_of_one_kind(verdict, name, odd, usual):
    calls = ("dp", 7, 4), ("dp", 8, 1), ("dp", 8, 1)
    records = [program(rank, [call], {"dp": [0, 1, 2]}) for rank, call in enumerate(calls)]
    records[0]["operations"][0]["operation"] = name
    assert verdict(*records)[1].splitlines()[1:3] == [
        f"  made {name} #1{odd} at job.py:7 in step",
        f"  the rest made all_reduce #1{usual} at job.py:8 in step",
    ]


def test_a_killed_rank_is_not_said_to_wait_in_the_call_where_its_journal_stops(verdict):
    step, groups = [("dp", 7, 4)], {"dp": [0, 1]}
    survivor = program(0, step * 5, groups)
    survivor["groups"][0]["dead"] = [1]
    out = verdict(survivor, program(1, step * 2, groups, reason="live", time=999.9))[1]
    assert "rank 1 (host b, pid 101): left only an earlier record" in out
    assert "waiting in all_reduce #5" in out and "waiting in all_reduce #2" not in out


def test_sizes_that_change_with_the_data_blame_neither_rank_alone(verdict):
    past = [call for count in (4, 9, 6) for call in (("tp", 7, count), ("tp", 8, 1))]
    records = (program(r, [*past, ("tp", 7, n)], {"tp": [0, 1]}) for r, n in enumerate((6, 11)))
    assert verdict(*records)[1].startswith("ranks 0-1 disagree about all_reduce #7")


def test_calls_that_a_failure_dropped_are_not_taken_for_skipped_ones(verdict):
    """A CUDA stream runs on past the queued calls of a group that has failed."""
    step, groups = [("tp", 7, 4), ("tp", 8, 4), ("dp", 9, 1)], {"tp": [0, 1], "dp": [0, 1]}
    healthy = program(0, step * 3, groups)
    failed, dropped = (call for call in healthy["operations"] if call["order"] in (4, 5))
    failed["state"] = "failed"
    healthy["operations"].remove(dropped)
    out = verdict(healthy, program(1, [*step, *step, ("tp", 7, 5)], groups))[1]
    assert out.startswith("rank 1 (host b, pid 101) passed 5 elements to all_reduce #5")


def test_a_wrong_send_is_found_though_it_succeeded_and_later_calls_were_dropped(verdict):
    step, groups = [("pp", 7, 4), ("pp", 8, 4), ("dp", 9, 1)], {"pp": [0, 1], "dp": [0, 1]}
    sender = program(0, [*step, *step, ("pp", 7, 5), *step[1:]], groups)
    receiver = program(1, [*step, *step, step[0]], groups)
    for one, name, peer in ((sender, "send", 1), (receiver, "receive", 0)):
        one["groups"][0] |= {"error": "sizes", "error_kind": "mismatch", "culprits": [0, 1]}
        for call in one["operations"]:
            if call["site"] == "7":
                call |= {"operation": name, "number": None, "peer": peer, "tag": 0}
    sender["operations"] = [call for call in sender["operations"] if call["order"] != 5]
    sender["operations"][-1] |= {"state": "queued", "began": None, "number": None}
    out = verdict(sender, receiver)[1]
    assert out.startswith('rank 0 (host b, pid 100) passed 5 elements to send in group "pp"')


def test_a_deadlock_with_no_past_blames_neither_rank_alone(verdict):
    groups = {"a": [0, 1], "b": [0, 1]}
    out = verdict(program(0, [("a", 7, 4)], groups), program(1, [("b", 8, 4)], groups))[1]
    assert out.splitlines()[:3] == [
        "ranks 0-1 are at different lines, and wait for each other: a deadlock",
        '  rank 0 waits in all_reduce #1 in group "a" at job.py:7 in step',
        '  rank 1 waits in all_reduce #1 in group "b" at job.py:8 in step',
    ]


def test_a_subgroup_of_version_1_gets_global_ranks(verdict):
    def with_pair(rank):
        whole = record(rank) | {"rank": rank}
        if rank >= 2:
            pair = record(rank - 2, 2, 8 - rank, RUNNING if rank == 2 else None, "2e", name="tp")
            whole["groups"] += pair["groups"]
            whole["operations"] += pair["operations"]
        return whole

    out = verdict(*map(with_pair, range(4)))[1]
    assert out.startswith('rank 3 (host b, pid 103) did not make all_reduce #6 in group "tp"')


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_saved_by_an_editor_reads_the_same(verdict, encoding):
    text = json.dumps(record(0, 1) | {"pid": 100.0}, indent=2).replace("\n", "\r\n")
    assert verdict(text.encode(encoding))[1].startswith("no rank is behind")


def test_bad_files_are_named_and_left_out(verdict, tmp_path, capsys):
    assert "has no file named" in command(capsys, "verdict", tmp_path)[2]
    assert "does not exist" in command(capsys, "verdict", tmp_path / "missing")[2]
    bad = [b'{"format": "accl-rec', b"[" * 100_000, b"[]", record(0) | {"version": 3}, record(9)]
    bad.append(record(0, last={"memory": "disk"}))
    status, _, err = verdict(*bad)
    causes = ["not JSON", "not JSON", "not a record", "newer than", "rank 9", "disk", "none of the"]
    assert status == 1
    assert all(cause in line for cause, line in zip(causes, err.splitlines(), strict=True))
    assert verdict(*bad, record(0, 1))[0] == 0


def test_no_damage_to_a_field_crashes_it(verdict):
    chance = random.Random(8)
    for _ in range(60):
        damaged = record(0, 2, 6, RUNNING)
        (group,), (call,) = damaged["groups"], damaged["operations"]
        part = chance.choice([damaged, group, group["begun"], call])
        part[chance.choice([*part, "peer", "tag"])] = chance.choice(
            [None, -1, 10**400, 1.5, float("nan"), "x", "\ud800", [], [3], {}, True]
        )
        status, out, _ = verdict(damaged, record(1, 2))
        assert status == 0 and out
    groups = {"a": [0, 1]}
    for _ in range(60):
        damaged = program(0, [("a", 7, 4), ("a", 7, 5)], groups, stats={"peers": [{"rank": 1}]})
        part = chance.choice([damaged, *damaged["groups"], *damaged["operations"]])
        key = chance.choice([*part, "peer", "tag", "culprits", "dead", "error", "error_time"])
        part[key] = chance.choice([None, -1, 7, 10**400, float("nan"), "x", [], [3], [0, 0], {}])
        status, out, _ = verdict(damaged, program(1, [("a", 7, 4)] * 2, groups))
        assert status == 0 and out
