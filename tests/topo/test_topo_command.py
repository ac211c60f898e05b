"""`accl topo`."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from topo_samples import DUMP, MESH, accl, gpu_matrix, mesh_matrix


def texts_in(picture):
    return [text.text for text in ElementTree.parse(picture).iterfind("{*}text")]


def test_the_summary_shows_the_tree_and_the_links(save):
    result = accl("topo", save(DUMP))
    assert result.out == (
        "2 GPUs, 2 NICs, 2 NUMA nodes; NVLink\n"
        "\n"
        "NUMA node 0  CPUs 0-3,32-33\n"
        "  PCIe switch 0000:10:00.0\n"
        "    GPU1  0000:1b:00.0  PCIe 4.0 x16\n"
        "    NIC0  mlx5_0  0000:1c:00.0  200 Gb/s\n"
        "NUMA node 1  CPUs 4-7\n"
        "  host bridge\n"
        "    GPU0  0000:81:00.0\n"
        "    NIC1  eth0  100 Gb/s\n"
        "\n"
        "      NVLinks  nearest NICs\n"
        "GPU0  GPU1 x4  eth0 (PHB)\n"
        "GPU1  GPU0 x4  mlx5_0 (PIX)\n"
    )


@pytest.mark.parametrize(
    ("text", "fabric", "bundles"),
    [
        (MESH, "NVLink mesh", 9),
        (gpu_matrix(8, lambda i, j: "NV18"), "NVSwitch", 8),
        (mesh_matrix(4, {(0, 1): 4, (2, 3): 4}), "NVLink in 2 islands", 2),
        (mesh_matrix(4, {}), "no NVLink", 0),
    ],
    ids=["mesh", "switch", "pairs", "pcie"],
)
def test_each_kind_of_box_is_named_listed_and_drawn(save, tmp_path, text, fabric, bundles):
    path, picture = save(text), tmp_path / "box.svg"
    assert accl("topo", path).out.splitlines()[0].endswith(f"; {fabric}")
    listed = json.loads(accl("topo", path, "--json", "-o", picture).out)
    assert len(listed["links"]) == bundles
    texts = texts_in(picture)
    assert sum(text.startswith("\u00d7") for text in texts) == bundles
    assert {f"GPU{gpu['index']}" for gpu in listed["gpus"]} <= set(texts)
    assert {name for nic in listed["nics"] for name in nic["names"]} <= set(texts)


def test_names_from_files_stay_text(tmp_path):
    name = '<b x="&">\x1b\x07\ud800'
    gpus, nics = [{"index": 0, "name": name}], [{"index": 0, "names": [name]}]
    path, picture = tmp_path / "<i>&.json", tmp_path / "box.svg"
    path.write_text(json.dumps({"version": 1, "gpus": gpus, "nics": nics, "notes": [name]}))
    assert accl("topo", path, "-o", picture).out.count('<b x="&">???') == 3
    assert texts_in(picture).count('<b x="&">???') == 2
    assert "<i>&.json" in texts_in(picture)


def test_the_setting_of_a_file_is_that_of_accl_topo_file(save, monkeypatch):
    path = save(mesh_matrix(2, {(0, 1): 2}))
    expected = "v1;assumed;gpu=,-1,0,;gpu=,-1,0,;link=0-1:2\n"
    assert accl("topo", path, "--setting").out == expected
    monkeypatch.setenv("ACCL_TOPO_FILE", str(path))
    assert accl("topo", "--setting").out == expected
    assert "ACCL_TOPO_FILE" in accl("topo").out


def test_this_machine_can_be_saved_drawn_and_read_again(save, tmp_path):
    here = accl("topo", "--json", "-o", tmp_path / "here.svg").out
    assert {"gpus", "nics", "links"} <= set(json.loads(here))
    assert accl("topo", save(here)).out == accl("topo").out
    assert "this machine" in texts_in(tmp_path / "here.svg")


def test_a_pipe_can_be_read():
    command = [sys.executable, "-m", "accl", "topo", "-"]
    out = subprocess.check_output(command, input=MESH, text=True, timeout=60)
    assert out.startswith("6 GPUs, 2 NICs, 2 NUMA nodes; NVLink mesh\n")


def test_mistakes_get_one_line(save, tmp_path):
    cut = accl("topo", path := save(MESH[:200]))
    assert (cut.status, cut.out, cut.err.count("\n")) == (1, "", 1)
    assert cut.err.startswith(f"accl: error: {path}: line 4: ")
    assert "cannot write" in accl("topo", save(MESH), "-o", tmp_path / "no/box.svg").err
    assert "must end in .svg" in accl("topo", "-o", tmp_path / "box.png").err
