import json
import os
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import accl
from accl.tune import profile
from accl.tune.profile import Cluster
from accl.tuning import Rule
from places import Place, assert_works
from release_files import SAMPLES

SAMPLE = SAMPLES / "profile.json"
TEXT = SAMPLE.read_text()
OURS = [Rule(min_bytes=1024, max_bytes=2047, algorithm="flat:ring", channels=2)]
THEIRS = [Rule(min_bytes=1024, max_bytes=2047, algorithm="flat:tree")]


def parsed(folder, data):
    (folder / "p.json").write_bytes(data if isinstance(data, bytes) else data.encode())
    return profile.load(folder / "p.json")


def test_version_1_is_read_and_written_back():
    hosts, gpus = profile.load(SAMPLE)
    assert hosts.shape["hosts"] == "2 x 4 ranks"
    assert hosts.rules[1] == Rule("all_reduce", False, 4 << 20, None, None, 1 << 20, 4, 8, 4 << 20)
    assert gpus.rules == [Rule("all_gather", True, 1 << 20, (2 << 20) - 1, channels=24)]
    assert profile.encode([hosts, gpus]).decode() == TEXT


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n") + "\r\n\t",
        json.dumps(json.loads(TEXT), sort_keys=True, separators=(",", ":")),
        TEXT.replace("65536", "6.5536e4").replace(": 24", ': 24.0, "algorithm": null'),
        TEXT.replace("Example", "\\u0045xample"),
    ],
    ids=["windows", "compact", "numbers", "escapes"],
)
def test_other_spellings_read_alike(tmp_path, text):
    assert parsed(tmp_path, text) == profile.load(SAMPLE)


BAD_FILES = {
    "corrupt: line 1: it is cut short": "",
    "corrupt: line 8: it is cut short": TEXT[: TEXT.index("hybrid")],
    "corrupt: line 21: it is not JSON": TEXT + "}",
    "corrupt: line 1: it is nested too deeply": "[" * 100_000,
    "corrupt: line 1: it is not JSON in UTF-8": TEXT.encode("utf-16"),
    'corrupt: line 16: "chanels" is not a key': TEXT.replace('channels": 24', 'chanels": 24'),
    "corrupt: line 16: channels is 99": TEXT.replace(": 24", ": 99"),
    "corrupt: line 16: a key is repeated": TEXT.replace(": 24", ': 24, "channels": 1'),
    'corrupt: line 16: "channels" is "-1"': TEXT.replace(": 24", ": -1"),
    'corrupt: line 16: "channels" is "4294967297"': TEXT.replace(": 24", ": 4294967297"),
    'corrupt: line 16: "channels" holds the wrong kind': TEXT.replace(": 24", ': "24"'),
    'corrupt: line 16: "?[2J" is not a collective': TEXT.replace("all_gather", "\\u001b[2J"),
    'corrupt: line 13: "rules" holds more than objects': TEXT.replace("24}", "24}, 7"),
    "corrupt: line 16: it is not JSON": TEXT.replace(": 24", ": 1e999"),
    "corrupt: line 6: it is not JSON in UTF-8": TEXT.replace("tcp", "é").encode("latin-1"),
    "corrupt: line 1: it has no version": TEXT.replace('"version": 1,', ""),
    "newer than this ACCL: it has version 2": TEXT.replace('"version": 1', '"version": 2, "x": 0'),
    "foreign: it is JSON, but not an ACCL profile": '{"version": 7, "gpus": []}',
    "foreign: a profile has at most": " " * 300_000 + TEXT,
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_refused_with_its_fault(tmp_path, words):
    with pytest.raises(accl.Error, match=re.escape(f"p.json is {words}")):
        parsed(tmp_path, BAD_FILES[words])


SIZES = st.integers(0, 1 << 12)
RULES = st.builds(
    lambda ends, open, channels: Rule(
        "reduce", False, min(ends), None if open else max(ends), channels=channels
    ),
    st.tuples(SIZES, SIZES),
    st.booleans(),
    st.sampled_from([None, 1, 2]),
)


def channels_at(rules, size):
    for rule in rules:
        most = size if rule.max_bytes is None else rule.max_bytes
        if rule.min_bytes.bit_length() <= size.bit_length() <= most.bit_length():
            return rule.channels
    return None


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(RULES, max_size=5))
def test_condensed_rules_have_the_same_effect(rules):
    condensed = profile.condense(rules)
    for size in [0, *(1 << power for power in range(15))]:
        assert channels_at(condensed[::-1], size) == channels_at(rules, size)


def test_saving_keeps_other_clusters_and_sizes_that_were_not_measured(tmp_path):
    hosts, gpus = parsed(tmp_path, TEXT)
    measured = [Rule(min_bytes=65536, max_bytes=131071), Rule(max_bytes=7, channels=1)]
    profile.save(tmp_path / "p.json", [Cluster(hosts.shape, measured)])
    new_hosts, new_gpus = profile.load(tmp_path / "p.json")
    assert new_gpus == gpus
    assert new_hosts.rules == [
        measured[1],
        replace(hosts.rules[0], min_bytes=131072),
        replace(hosts.rules[1], socket_buffer_bytes=None),
        hosts.rules[2],
    ]


def test_saving_loses_no_file(tmp_path, monkeypatch):
    path, clusters = tmp_path / "p.json", profile.load(SAMPLE)[1:]
    path.write_text(newer := BAD_FILES["newer than this ACCL: it has version 2"])
    with pytest.raises(accl.UnsupportedError, match="newer"):
        profile.save(path, clusters)
    assert path.read_text() == newer

    path.write_text("my notes")
    assert profile.save(path, clusters).read_text() == "my notes"
    assert profile.load(path) == clusters

    def interrupt(_):
        raise KeyboardInterrupt

    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        profile.save(path, profile.load(SAMPLE))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def join(me, variables):
    """Returns the shape and the rules of the world, and of ranks 2 and 1 joined in both ways."""
    os.environ.update(variables[me.rank])
    with accl.Communicator.from_env() as comm:
        assert_works(comm, Place("cpu"))
        groups = [comm]
        part = comm.split(0 if me.rank else None, -me.rank)
        id = bytearray(accl.unique_id() if me.rank == 2 else bytes(128))
        comm.broadcast(id, 2)
        if part:
            groups += [part, accl.Communicator(bytes(id), 2 - me.rank, 2)]
        found = [(group.cluster_shape(), group.rules()) for group in groups]
        for group in groups:
            group.close()
    return found


@pytest.fixture
def start(shared_ranks):
    def run(*variables):
        outcomes = shared_ranks(3).attempt(join, (variables * 3)[:3])
        assert all(outcome.ok for outcome in outcomes), "\n".join(map(str, outcomes))
        return [outcome.value for outcome in outcomes], "".join(one.stderr for one in outcomes)

    return run


@pytest.fixture
def shapes(start):
    found, _ = start({"ACCL_PROFILE": "none"})
    return [shape for shape, _ in found[1][:2]]


def at(path):
    return {"ACCL_PROFILE": str(path)}


def test_all_ranks_and_groups_follow_rank_0s_profile(start, shapes, tmp_path):
    whole, pair = shapes
    assert (whole["hosts"], whole["transport"], pair["hosts"]) == (
        "1 x 3 ranks",
        "shm",
        "1 x 2 ranks",
    )
    in_pairs = [Rule("broadcast", channels=1)]
    profile.save(
        tmp_path / "a", [*profile.load(SAMPLE), Cluster(whole, OURS), Cluster(pair, in_pairs)]
    )
    profile.save(tmp_path / "c", [Cluster(whole, THEIRS), Cluster(pair, THEIRS)])
    found, log = start(at(tmp_path / "a"), at(tmp_path / "missing"), at(tmp_path / "c"))
    assert found == [[(whole, OURS)], *[[(whole, OURS), (pair, in_pairs), (pair, in_pairs)]] * 2]
    assert log == ""


def test_the_cache_folder_needs_no_setting(start, shapes, tmp_path):
    default = {
        "ACCL_PROFILE": "",
        "ACCL_CACHE_DIR": "",
        "XDG_CACHE_HOME": "",
        "HOME": str(tmp_path),
    }
    found, log = start(default)
    assert (found[0][0][1], log) == ([], "")
    profile.save(tmp_path / ".cache/accl/profile.json", [Cluster(shapes[0], OURS)])
    found, log = start(default)
    assert ([rules for _, rules in found[2]], log) == ([OURS, [], []], "")
    assert start(at("none"))[0][0][0][1] == []


def test_a_profile_that_others_can_change_is_followed_only_if_named(start, shapes, tmp_path):
    path = tmp_path / "profile.json"
    profile.save(path, [Cluster(shapes[0], OURS)])
    path.chmod(0o666)
    found, log = start({"ACCL_PROFILE": "", "ACCL_CACHE_DIR": str(tmp_path)})
    assert found[0][0][1] == []
    assert "can be changed by another user" in log
    assert start(at(path))[0][0][0][1] == OURS


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TEXT[:99], "is corrupt: line"),
        (TEXT.replace('"version": 1', '"version": 2'), "is newer"),
        (TEXT, "is foreign: it was made on other clusters than this one (hosts: 1 x 3 ranks"),
        (None, "cannot be read: No such file"),
        (os.mkfifo, "cannot be read: it is not a file"),
    ],
    ids=["corrupt", "newer", "foreign", "missing", "pipe"],
)
def test_a_job_ignores_a_bad_profile_with_one_warning(start, tmp_path, text, words):
    path = tmp_path / "p.json"
    if text:
        text(path) if callable(text) else path.write_text(text)
    found, log = start(at(path))
    assert not any(rules for groups in found for _, rules in groups)
    assert log.count("\n") == 1 and f"the profile {path} is ignored, because it {words}" in log


def test_a_profile_that_only_another_host_has_is_reported(start, tmp_path):
    def on(host):
        folder = str(tmp_path / host)
        return at("") | {"NCCL_HOSTID": host, "NCCL_SOCKET_IFNAME": "lo", "ACCL_CACHE_DIR": folder}

    try:
        shape = start(on("a"), on("b"), on("b"))[0][0][0][0]
        assert (shape["hosts"], shape["transport"]) == ("1 x 1 rank, 1 x 2 ranks", "tcp")
        profile.save(tmp_path / "b/profile.json", [Cluster(shape, OURS)])
        found, log = start(on("a"), on("b"), on("b"))
        assert [groups[0][1] for groups in found] == [[], [], []]
        assert log.count("\n") == 1 and re.search(r"host of rank 1 \(host b.*copy it there", log)
        found, log = start(on("b"), on("b"), on("a"))
        assert ([groups[0][1] for groups in found], log) == ([OURS] * 3, "")
    finally:
        start(at("none") | {"NCCL_HOSTID": ""})


def test_a_run_that_did_not_try_socket_buffers_keeps_the_earlier_one(tmp_path):
    hosts, _ = parsed(tmp_path, TEXT)
    profile.save(tmp_path / "p.json", [Cluster(hosts.shape, OURS)], keep_buffer=True)
    rules = profile.load(tmp_path / "p.json")[0].rules
    assert hosts.rules[1] in rules and replace(OURS[0], socket_buffer_bytes=4 << 20) in rules


def saved(path, *runs):
    for cluster, keep_buffer in runs:
        profile.save(path, [cluster], keep_buffer)
    return profile.load(path)


@pytest.mark.parametrize("slices", [None, 1 << 20])
def test_a_shorter_run_keeps_what_was_measured_above_it(tmp_path, slices):
    shape = parsed(tmp_path, TEXT)[0].shape
    above, last = Rule(min_bytes=1 << 27, channels=4), Rule(min_bytes=1 << 25, slice_bytes=slices)
    (cluster,) = saved(tmp_path / "new.json", *((Cluster(shape, [r]), True) for r in (above, last)))
    assert cluster.rules == [replace(last, max_bytes=(1 << 27) - 1)] * bool(slices) + [above]


@pytest.mark.parametrize(("keep", "size"), [(True, 4 << 20), (False, 1 << 20), (False, None)])
def test_host_and_cuda_calls_get_one_socket_buffer(tmp_path, keep, size):
    shape = parsed(tmp_path, TEXT)[0].shape
    first = Cluster(shape, [Rule(channels=2, socket_buffer_bytes=4 << 20)])
    rule = Rule(cuda=True, channels=4, socket_buffer_bytes=None if keep else size)
    second = Cluster(shape | {"gpus": "2 x A10G"}, [rule])
    host, cuda = saved(tmp_path / "new.json", (first, False), (second, keep))
    assert {one.socket_buffer_bytes for one in host.rules + cuda.rules} == {size}
    assert (host.rules[0].channels, cuda.rules[0].channels) == (2, 4)
