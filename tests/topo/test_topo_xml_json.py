"""NCCL's topology XML, and the JSON of `accl topo`."""

import contextlib
import json
import random
import re
import textwrap

import pytest
from topo_samples import DUMP, MESH, accl, gpu_matrix, lanes_of

from accl import InvalidArgumentError, topo


def on_one_cpu(devices):
    return f'<system version="1">\n<cpu numaid="0">\n{devices}\n</cpu>\n</system>'


def test_a_dump_reads_right(read):
    machine = read(DUMP)
    assert [(gpu.index, gpu.bus_id, gpu.numa_node, gpu.cpus) for gpu in machine.gpus] == [
        (0, "0000:81:00.0", 1, "4-7"),
        (1, "0000:1b:00.0", 0, "0-3,32-33"),
    ]
    assert (machine.gpus[1].pcie_generation, machine.gpus[1].pcie_width) == (4, 16)
    assert [(nic.names, nic.gbps, nic.pcie_width) for nic in machine.nics] == [
        (("mlx5_0",), 200, None),
        (("eth0",), 100, None),
    ]
    assert machine.gpus[1].distance(machine.nics[0]).name == "PIX"
    assert machine.setting() == (
        "v1;gpu=0000:81:00.0,1,0,eth0;gpu=0000:1b:00.0,0,0,mlx5_0;link=0-1:4"
    )


def test_links_to_several_switches_add_up(read):
    links = "".join(
        f'<nvlink target="{target}" count="{count}" tclass="0x068000"/>'
        for target, count in [("0000:c1:00.0", 4), ("0000:c2:00.0", 5), ("fffffff:ffff:ff", 9)]
    )
    machine = read(on_one_cpu(f'<pci busid="0000:01:00.0"><gpu dev="3">{links}</gpu></pci>'))
    assert lanes_of(machine) == {(3, None): 18}


def test_without_numbers_gpus_count_in_bus_order(read):
    machine = read(
        on_one_cpu("".join(f'<pci busid="000{d}:00:00.0" class="0x030200"/>' for d in "b3a"))
    )
    assert [gpu.bus_id[:4] for gpu in machine.gpus] == ["0003", "000a", "000b"]
    assert "no NVLink" in machine.notes[0]


def test_an_overlay_alone_says_what_it_is(read):
    machine = read(on_one_cpu('<pci busid="0000:00:16.0"/><pci busid="0000:00:17.0"/>'))
    assert (machine.gpus, machine.nics) == ((), ())
    assert "NCCL_TOPO_FILE" in machine.notes[0]


def as_json(path):
    return accl("topo", path, "--json").out


@pytest.mark.parametrize(
    "paste",
    [
        lambda text: f"me@box:~$ cat saved\n{text}me@box:~$ ",
        lambda text: f"```\n{textwrap.indent(text, '    ')}```\n".replace("\n", "\r\n"),
        lambda text: text.replace("0000:81", "\x1b[01;31m0000:81\x1b[m\x1b[K"),
        lambda text: text.replace("  ", "\xa0 ").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
)
def test_a_paste_reads_the_same(read, save, paste):
    assert read(paste(DUMP)) == read(paste(as_json(save(DUMP)))) == read(DUMP)


def test_a_declaration_and_comments_are_skipped(read):
    text = f'\n<?xml version="1.0" encoding="UTF-16"?>\n<!--\n GPU0 X PIX\n-->\n{DUMP}'
    assert read(text.encode("utf-16")) == read(DUMP)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'<!DOCTYPE system [<!ENTITY a "0">]>\n{DUMP}', "line 1: a DOCTYPE is not allowed"),
        (DUMP.replace('"eth0"', '"&a;"'), "line 20: .*undefined entity"),
        ("$ cat saved\n" + DUMP[:200], "line 5: the XML is cut off"),
        (DUMP.removesuffix("</system>\n"), "line 21: the XML is cut off"),
        (DUMP.replace("</gpu>", "</gp>"), "line 8: .*mismatched tag"),
        (DUMP + DUMP, "line 23: a second <system>"),
        ("<!-- rings -->\n<graphs/>", "line 2: the root .* not 'graphs'"),
        ("<system/>", "line 1: <system> has no <cpu>"),
        (DUMP.replace('numaid="1"', 'numaid="one"'), "line 15: numaid='one' is not a whole"),
        (DUMP.replace("000000f0", "4-7"), "line 15: affinity='4-7' is not a mask"),
        (DUMP.replace("0000:82:00.0", "82"), "line 19: busid='82' is not like"),
        (DUMP.replace("0000:82", "0000:81"), "line 19: 0000:81:00.0 is also on line 16"),
        (DUMP.replace('count="4"', 'count="2"', 1), "line 6: .*not symmetric: GPU1 has 2"),
        (DUMP.replace('count="4"', 'count="999"'), "line 6: .*limit of 255"),
        (on_one_cpu("<pci>" * 5000), "line 3: .*limit of 32"),
        (on_one_cpu("<nic/>" * 2049), "2049 NICs, over the limit of 2048"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_bad_xml_is_named_with_its_line(read, text, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read(text)


@pytest.mark.parametrize("text", [MESH, DUMP, gpu_matrix(8, lambda i, j: "NV12")], ids="123")
def test_json_reads_back_as_the_same_machine(read, save, text):
    assert read(as_json(save(text))) == read(text)


def test_a_whole_number_of_gbps_is_saved_like_any_other(save):
    text = (
        '{"version": 1, "gpus": [{"index": 0}], "nics": [{"index": 0, "gbps": 200}], "links": []}'
    )
    assert '"gbps": 200.0' in as_json(save(text))


VERSION_1 = """{
  "version": 1,
  "gpus": [
    {"index": 4, "bus_id": "00000000:0A:00.0", "numa_node": 1, "a_later_key": true},
    {"index": 2, "numa_node": null}
  ],
  "nics": [{"index": 0, "names": ["eth1"], "numa_node": 1}, {"index": 1, "numa_node": 0}],
  "links": [
    {"kind": "nvlink", "source": 4, "target": 2, "lanes": 3},
    {"kind": "nvswitch", "source": 2, "target": null, "lanes": 6}
  ]
}
"""


def test_numbers_with_a_point_and_names_with_spaces_read_alike(read):
    text = re.sub(r": (\d+)\b", r": \1.0", VERSION_1).replace('"eth1"', '" eth1 "')
    assert read(text).setting() == read(VERSION_1).setting()


def test_version_1_stays_readable(read):
    assert read(VERSION_1).setting() == "v1;gpu=0000:0a:00.0,1,0,eth1;gpu=,-1,6,;link=0-1:3"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "it has version 2, and this ACCL reads 1"),
        ('"version": 1,', "", 'lacks the "version"'),
        ("  ]\n}\n", "", "line 10: the JSON is cut off"),
        ("true}", "yes}", "line 4: the JSON is not valid"),
        ("]\n}\n", ']\n}\n{"version": 1}', "line 13: a second object"),
        ("true}", "[" * 200_000, "nested too deeply"),
        ('"index": 2', '"index": 4', r"gpus\[1\] repeats the index 4"),
        ('"index": 2,', "", r"gpus\[1\].index is missing"),
        ("00000000:0A:00.0", "0a;link=", r"gpus\[0\].bus_id is .* like 0000:07:00.0"),
        ('["eth1"]', '"eth1"', r"nics\[0\].names .* a list of strings"),
        ('"lanes": 3', '"lanes": 0', r"links\[0\].lanes is '0', and must be from 1 to 255"),
        ('"target": 2', '"target": 7', r"links\[0\] must join different GPUs"),
        ('"target": 2', '"target": 4', r"links\[0\] must join different GPUs"),
        ('"target": null', '"target": 4', r"links\[1\]: an nvlink has a target"),
        ('switch", "source": 2, "target": null', 'link", "source": 2, "target": 4', "same ends"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_is_named_with_its_place(read, old, new, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read(VERSION_1.replace(old, new))


@pytest.mark.parametrize("text", [MESH, DUMP, VERSION_1], ids=["matrix", "xml", "json"])
def test_damage_gives_a_machine_or_a_message(save, tmp_path, text):
    chance = random.Random(1)
    for _ in range(70):
        start = chance.randrange(len(text))
        other = chance.randrange(len(text))
        patch = chance.choice(["", "-1", "\n", "9" * 5000, "\u0663", text[other : other + 9]])
        path = save(text[:start] + patch + text[start + chance.randrange(9) :])
        with contextlib.suppress(InvalidArgumentError):
            machine = topo.load(path)
            assert json.loads(as_json(path))["version"] == 1
            assert accl("topo", path, "-o", tmp_path / "picture.svg").status == 0
            assert machine.setting().count("gpu=") == len(machine.gpus)
