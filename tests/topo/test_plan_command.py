"""`accl plan`."""

import json
from collections import Counter
from xml.etree import ElementTree

import pytest
from topo_samples import MESH, MESH_LANES, accl, gpu_matrix, mesh_matrix

GIB = 1 << 30


def plan(*arguments):
    result = accl("plan", *arguments, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def lane_loads(report):
    """The bytes on one lane of each bundle and direction, counted from the trees."""
    loads = Counter()
    for tree in report["trees"]:
        for parent, child in tree["edges"]:
            lanes = MESH_LANES[min(parent, child), max(parent, child)]
            load = tree["share"] * report["bytes"] / lanes
            loads[parent, child] += load * (report["collective"] != "reduce_scatter")
            loads[child, parent] += load * (
                report["collective"] in ("all_reduce", "reduce_scatter")
            )
    return loads


@pytest.mark.parametrize("collective", ["all_reduce", "all_gather", "reduce_scatter", "broadcast"])
@pytest.mark.parametrize("gpus", [[0, 1, 2, 3, 4, 5], [5, 2, 1, 4]])
def test_trees_span_the_chosen_gpus_by_the_files_numbers(save, collective, gpus):
    report = plan(collective, "--topo", save(MESH), "--gpus", ",".join(map(str, gpus)))
    assert (report["algorithm"], report["gpus"], report["modelled"]) == ("ntrees", gpus, True)
    assert report["version"] == 1
    assert sum(tree["share"] for tree in report["trees"]) == pytest.approx(1)
    for tree in report["trees"]:
        assert sorted([tree["root"], *(child for _, child in tree["edges"])]) == sorted(gpus)
        assert collective != "broadcast" or tree["root"] == gpus[0]
    loads, link = lane_loads(report), report["busiest_link"]
    assert link["kind"] == "nvlink"
    assert link["bytes"] / link["lanes"] == pytest.approx(max(loads.values()), rel=1e-3)
    assert loads[link["source"], link["target"]] == pytest.approx(max(loads.values()), rel=1e-3)
    others = [bid["seconds"] for bid in report["runners_up"]]
    assert 0 < report["bound_seconds"] <= report["seconds"] <= min(others)


def test_a_chain_carries_everything_on_its_thin_link(save):
    path = save(mesh_matrix(4, {(1, 3): 2, (2, 3): 1}))
    report = plan("broadcast", "--topo", path, "--gpus", "1-3", "--bytes", "1GiB")
    link = {"kind": "nvlink", "source": 3, "target": 2, "lanes": 1, "bytes": GIB}
    assert report["busiest_link"] == link
    assert report["trees"] == [{"share": 1, "root": 1, "edges": [[1, 3], [3, 2]]}]


def test_the_box_decides_the_algorithm(save):
    switched = save(gpu_matrix(8, lambda i, j: "NV18"))
    one_host = plan("all_reduce", "--topo", switched)
    assert (one_host["algorithm"], one_host["trees"]) == ("direct", [])
    assert one_host["busiest_link"]["kind"] == "nvswitch"
    four_hosts = plan("all_reduce", "--topo", switched, "--hosts", 4)
    assert (four_hosts["algorithm"], four_hosts["busiest_link"]["kind"]) == ("hybrid", "network")
    assert four_hosts["busiest_link"]["bytes"] == pytest.approx(2 * GIB * 3 / 4)


def test_accl_algo_is_honoured(save, monkeypatch):
    monkeypatch.setenv("ACCL_ALGO", "cpu_reduce")
    report = plan("all_reduce", "--topo", save(MESH))
    assert (report["algorithm"], report["trees"]) == ("cpu_reduce", [])


@pytest.mark.parametrize(
    ("arguments", "size", "dtype"),
    [
        ("allreduce --bytes 1.5k --dtype half", 1536, "float16"),
        ("broadcast --bytes 1001 --dtype complex64", 1000, "complex64"),
        ("all-gather --bytes 1000", 3 * 320, "float32"),
        ("all_to_all --bytes 1000 --hosts 2 --dtype bool", 6 * 160, "bool"),
    ],
)
def test_the_size_is_rounded_as_in_nccl_tests(arguments, size, dtype):
    report = plan(*arguments.split(), "--ranks", 3)
    assert (report["bytes"], report["dtype"], report["gpus"]) == (size, dtype, [])


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "--gpus 4",
        "--gpus 0,5",
        "--gpus 0,1,3,4 --hosts 3",
        "--ranks 1",
        "--ranks 8 --hosts 2048",
    ],
)
def test_text_and_picture_show_the_bids_and_trees_as_modelled(save, tmp_path, arguments):
    where = [] if "--ranks" in arguments else ["--topo", save(MESH)]
    report = plan("all_reduce", *where, *arguments.split())
    out = accl("plan", "all_reduce", *where, *arguments.split(), "-o", tmp_path / "plan.svg").out
    texts = [text.text for text in ElementTree.parse(tmp_path / "plan.svg").iterfind("{*}text")]
    for shown in (out, "\n".join(texts)):
        assert "modelled" in shown
        assert "lower bound" in shown
        assert all(bid["description"] in shown for bid in [report, *report["runners_up"][:5]])
    assert sum(text.endswith("%") for text in texts) == len(report["trees"])
    assert all(f"{a}>{b}" in out for tree in report["trees"] for a, b in tree["edges"])


@pytest.mark.parametrize("collective", ["all_reduce", "reduce_scatter", "gather", "all_to_all"])
@pytest.mark.parametrize("hosts", ["1", "3"])
def test_the_checker_proves_the_chosen_plan(save, collective, hosts):
    for place, ranks in ((("--topo", save(MESH)), 6), (("--ranks", "5"), 5)):
        arguments = (collective, *place, "--hosts", hosts)
        report = plan(*arguments, "--check")
        assert report["checked_steps"] >= ranks * int(hosts)
        assert plan(*arguments) == report | {"checked_steps": None}
    assert f"checked {report['checked_steps']} steps" in accl("plan", *arguments, "--check").out
    assert "checked" not in accl("plan", *arguments).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("all_reduce", "this machine has no GPU"),
        ("all_reduce --topo MESH --gpus 0,6", "no GPU 6: its GPUs are 0-5"),
        ("all_reduce --topo MESH --gpus 1,0-2", "GPU 1 is chosen twice"),
        ("all_reduce --topo MESH --gpus 2-1", "not a list of GPUs"),
        ("all_reduce --topo MESH --ranks 2", "--ranks is for host memory"),
        ("all_reduce --ranks 2 --hosts 0", "not a whole number from 1"),
        ("all_reduce --ranks 2 --hosts 99999", "a plan is for 1 to"),
        ("all_reduce --ranks 3 --hosts 43 --check", "up to 128 ranks, not 129"),
        ("all_reduce --ranks 2 --bytes 1X", "not a size"),
        ("all_gather --ranks 8 --bytes 64", "the least is 128"),
        ("all_reduce --ranks 2 --dtype float33", "float33"),
        ("all_sum --ranks 2", "all_reduce"),
    ],
)
def test_a_mistake_is_named(save, monkeypatch, arguments, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = accl("plan", *(save(MESH) if word == "MESH" else word for word in arguments.split()))
    assert (bool(result.status), result.out) == (True, "")
    assert message in result.err.splitlines()[-1]
