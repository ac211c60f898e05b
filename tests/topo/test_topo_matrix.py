"""Saved `nvidia-smi topo -m` output."""

import contextlib
import random
import textwrap

import pytest
from topo_samples import MESH, MESH_LANES, gpu_matrix, lanes_of, matrix, mesh_matrix, pairs

from accl import InvalidArgumentError, topo


def test_a_mesh_reads_right(read):
    machine = read(MESH)
    assert lanes_of(machine) == MESH_LANES
    assert [gpu.numa_node for gpu in machine.gpus] == [0, 0, 0, 1, 1, 1]
    assert machine.numa_nodes == (topo.NumaNode(0, "0-7,16-23"), topo.NumaNode(1, "8-15,24-31"))
    assert [(nic.names, nic.numa_node) for nic in machine.nics] == [
        (("mlx5_0",), 0),
        (("mlx5_1",), 1),
    ]
    distances = [gpu.distance(machine.nearest_nics(gpu)[0]).name for gpu in machine.gpus]
    assert distances == ["PIX", "PIX", "PHB", "PXB", "PXB", "NODE"]


def underlined(start, end):
    return MESH.replace("\tGPU0", f"\t{start}GPU0", 1).replace("NUMA ID", f"NUMA ID{end}", 1)


PASTES = {
    "colour codes": underlined("\x1b[4m", "\x1b[0m"),
    "colour codes without their escape": underlined("[4m", "[0m"),
    "colour codes spelled out": underlined("^[[4m", "\ufffd[0m"),
    "spaces": MESH.expandtabs(),
    "single spaces": MESH.replace("\t", " ").lstrip(),
    "no-break spaces": MESH.expandtabs().replace(" ", "\xa0"),
    "Windows-1252": MESH.expandtabs().replace(" ", "\xa0").encode("cp1252"),
    "CRLF": MESH.replace("\n", "\r\n"),
    "CR": MESH.replace("\n", "\r"),
    "blank lines": MESH.replace("\n", "\n\n"),
    "prompts": f"\x1b]0;me\x07me@box:~$ nvidia-smi topo -m\n{MESH}me@box:~$ ",
    "prose": f"GPU0 and GPU1 are slow, see:\n```\n{MESH}```\nWhy?",
    "a title on the header's line": f"GPU Topology:{MESH}",
    "indent": textwrap.indent(MESH, "    "),
    "quoted": textwrap.indent(MESH, "> "),
    "quoted without a space": textwrap.indent(MESH, ">>"),
    "a log's prefix without a space": textwrap.indent(MESH, "[rank0]:"),
    "header cells run together": MESH.replace("0\tNIC1\tCPU Affinity\t", "0NIC1CPU Affinity"),
    "cells run together": MESH.replace("SYS\tSYS", "SYSSYS").replace("NV1\tNV", "NV1NV"),
    "a log's prefix": textwrap.indent(MESH, "[box:0] 12:00:01 "),
    "Markdown table": MESH.replace("\t", " | ").replace("ID\n", "ID\n|---|:-:|\n"),
    "SOC for SYS": MESH.replace("SYS", "SOC"),
    "peer access below": MESH + "\tGPU0\tGPU1\nGPU0\tX\tOK\nGPU1\tOK\tX\n",
    **{name: MESH.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
}


@pytest.mark.parametrize("how", PASTES)
def test_a_paste_reads_the_same(read, how):
    assert read(PASTES[how]) == read(MESH)


@pytest.mark.parametrize(
    ("count", "lanes", "switched"),
    [
        *((8, 18, True), (8, 12, True), (16, 6, True), (4, 12, True), (3, 18, True)),
        *((4, 6, False), (4, 4, False), (4, 2, False), (2, 12, False), (2, 18, False)),
    ],
)
def test_equal_bundles_are_a_switch_only_if_no_gpu_has_so_many_lanes(read, count, lanes, switched):
    machine = read(gpu_matrix(count, lambda i, j: f"NV{lanes}"))
    ends = [(i, None) for i in range(count)] if switched else pairs(count)
    assert lanes_of(machine) == dict.fromkeys(ends, lanes)


def test_a_gpu_with_a_dead_lane_is_still_on_the_switch(read):
    machine = read(gpu_matrix(8, lambda i, j: "NV17" if 5 in (i, j) else "NV18"))
    assert [machine.switch_lanes(gpu) for gpu in machine.gpus] == [18] * 5 + [17] + [18] * 2


@pytest.mark.parametrize(
    ("titles", "tail", "cpus", "node"),
    [
        ("", "", "", None),
        ("CPU Affinity", "0-5", "0-5", None),
        ("CPU Affinity\tNUMA Affinity", "0-23\tN/A", "0-23", None),
        ("CPU Affinity\tNUMA Affinity", "0-191\t0-1", "0-191", None),
        ("CPU Affinity\tNUMA Affinity\tGPU NUMA ID", "\t\t\tN/A", "", None),
        ("CPU Affinity\tNUMA Affinity\tGPU NUMA ID", "\t3\t\tN/A", "", 3),
        ("CPU Affinity\tNUMA Affinity\tGPU NUMA ID", "0-71\t0\t\t1", "0-71", 0),
    ],
)
def test_affinities_may_be_missing(read, titles, tail, cpus, node):
    for count in (1, 2):
        gpu = read(gpu_matrix(count, lambda i, j: "PHB", titles, lambda _: tail)).gpus[-1]
        assert (gpu.cpus, gpu.numa_node) == (cpus, node)


@pytest.mark.parametrize(
    ("lists", "nodes"),
    [
        (["0,3-5,7-9", "0,3-5,7-9", "1,11-13", "1,11-13"], [0, 0, 1, 1]),
        (["0,2-8"], [0]),
        (["0-1", "2-3"], [0, 2]),
    ],
)
def test_a_gpu_is_on_the_first_of_its_numa_nodes(read, lists, nodes):
    titles = "CPU Affinity\tNUMA Affinity"
    text = gpu_matrix(len(lists), lambda i, j: "NV18", titles, lambda i: f"0-3\t{lists[i]}")
    assert [gpu.numa_node for gpu in read(text).gpus] == nodes


def test_an_old_driver_names_nics_and_numbers_no_nodes(read):
    labels, tails = ["GPU0", "GPU1", "mlx4_0"], ["6-11", "0-5", ""]
    text = matrix(
        labels, lambda *ends: "PHB" if ends == (0, 2) else "SOC", "CPU Affinity", tails.__getitem__
    )
    machine = read(text)
    assert [gpu.numa_node for gpu in machine.gpus] == [1, 0]
    assert [(nic.names, nic.numa_node) for nic in machine.nics] == [(("mlx4_0",), 1)]
    assert "does not number" in machine.notes[0]


@pytest.mark.parametrize("seed", range(25))
def test_the_tree_has_the_distances_of_the_matrix(read, seed):
    chance = random.Random(seed)
    places = [[chance.randrange(2) for _ in range(4)] for _ in range(9)]  # Node, bridge, switches.

    def cell(i, j):
        shared = next((k for k in range(4) if places[i][k] != places[j][k]), 4)
        return ("SYS", "NODE", "PHB", "PXB", "PIX")[shared]

    machine = read(
        gpu_matrix(9, cell, "CPU Affinity\tNUMA Affinity", lambda i: f"0-3\t{places[i][0]}")
    )
    for i, j in pairs(9):
        assert machine.gpus[i].distance(machine.gpus[j]).name == cell(i, j)


@pytest.mark.parametrize("seed", range(10))
def test_a_random_mesh_keeps_its_lanes(read, seed):
    chance = random.Random(seed)
    lanes = {pair: chance.randint(1, 4) for pair in pairs(8) if chance.random() < 0.6}
    assert lanes_of(read(mesh_matrix(8, lanes))) == lanes


LINES = MESH.splitlines(keepends=True)
SWITCHED = gpu_matrix(3, lambda i, j: "NV18", "CPU Affinity\tNUMA Affinity", lambda _: "0-51\t1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINES[0], "line 1: no row follows"),
        ("".join(LINES[1:]), "line 1: no header"),
        ("".join(LINES[:4]), "line 4: the matrix is cut off: GPU3 has no row"),
        ("".join(LINES[:3] + LINES[4:]), "line 4: expected the row of 'GPU2'"),
        ("".join(LINES[:8] + LINES[9:]), "line 10: expected the row of 'NIC1'"),
        ("".join(LINES[:4]) + "GPU3\tNV1\tSYS", "line 5: the row of GPU3 has 2 of 8 cells"),
        ("".join(line[:20] + "\n" for line in MESH.expandtabs().splitlines()), "line 4: .*cut off"),
        (MESH.replace("\tNIC1\tCPU", "\tCPU"), "line 2: the row of GPU0 has more cells"),
        (gpu_matrix(2, lambda i, j: "PHB") + "GPU2\tPHB\tPHB", "line 4: this row has no column"),
        (SWITCHED.removesuffix("51\t1\n") + "5", "line 4: the row of GPU2 is cut off"),
        (MESH.replace("GPU1\tNV2", "GPU1\tNV1"), "line 3: .*not symmetric.* line 2 GPU0 has NV2"),
        (MESH.replace("GPU2\tNV1", "GPU2\tNV0"), "line 4: GPU2 has 'NV0' under GPU0"),
        (MESH.replace("GPU2\tNV1", "GPU2\tX"), "line 4: GPU2 has X under GPU0"),
        (MESH.replace("PHB", "NV1"), "line 4: .*NVLinks join only GPUs"),
        (MESH.replace("NV2", "NV999"), "line 2: NV999 is over the limit of 255"),
        (MESH.replace("\tGPU1", "\tGPU0", 1), "line 1: the header has 'GPU0' twice"),
        (MESH.replace("8-15,", "8..15,"), "line 5: GPU3 has '8..15,24-31', not an affinity"),
        (MESH + MESH, "line 22: a second matrix"),
        ("".join(f"a: {line}b: {line}" for line in LINES), "line 4: a second matrix.* line 3"),
        ("".join(LINES[:3]) + MESH, "line 5: a second matrix"),
        (2 * gpu_matrix(1, None, "CPU Affinity", lambda _: "0-3"), "line 4: a second matrix"),
        (gpu_matrix(257, lambda i, j: "SYS"), "257 GPUs, over the limit of 256"),
        (MESH + " " * 2**20, "over the limit of 1 MiB"),
        (" \n", "it is empty"),
        ("bash: nvidia-smi: command not found", "neither the matrix"),
        (b"\x1f\x8b\x08\x00\x12\x34\x56\x78\x9a", "line 1: .* not text"),
    ],
    ids=lambda value: value if len(value) < 60 and isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line_or_limit(save, text, message):
    path = save(text)
    with pytest.raises(InvalidArgumentError, match=f"^{path}: .*{message}"):
        topo.load(path)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    for path, message in [
        (tmp_path / "no", "No such"),
        (tmp_path, "directory"),
        ("/dev/zero", "limit"),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"^{path}: .*{message}"):
            topo.load(path)


def test_no_cut_inside_the_matrix_passes_for_a_smaller_machine(read):
    for length in range(MESH.index("\n\nLegend")):
        with pytest.raises(InvalidArgumentError):
            read(MESH[:length])
    for start in range(2, MESH.index("NIC0\tPIX")):
        with contextlib.suppress(InvalidArgumentError):
            assert read(MESH[start:]) == read(MESH)
