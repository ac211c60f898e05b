"""Discovery on a made-up box, and the setting that the core gets."""

import subprocess
import sys

import pynvml
import pytest
from topo_box import SWITCH, Card, Nvml, SysfsTree, four_cards, refuse, two_sockets
from topo_samples import MESH, lanes_of

from accl import InvalidArgumentError, topo
from accl.topo import nvml, setting


@pytest.fixture(scope="module")
def sockets(tmp_path_factory):
    return two_sockets(tmp_path_factory.mktemp("sys")).root


@pytest.fixture
def install(monkeypatch):
    def install_cards(cards, **options):
        library = Nvml(cards, **options)
        monkeypatch.setattr(nvml, "import_library", lambda: library)
        return library

    setting._discovered.cache_clear()
    yield install_cards
    setting._discovered.cache_clear()


def buses(machine):
    return " ".join(gpu.bus_id[5:7] for gpu in machine.gpus)


def test_a_box_with_two_sockets(install, sockets):
    library = install(four_cards()[::-1])
    machine = topo.discover(sysfs=sockets)
    assert machine.setting() == (
        "v1;gpu=0000:0a:00.0,0,0,ib0+mlx5_0;gpu=0000:0b:00.0,0,0,ib0+mlx5_0;"
        "gpu=0000:81:00.0,1,0,eth1+rxe0;gpu=0000:c1:00.0,1,0,eth1+rxe0;link=0-1:2;link=2-3:1"
    )
    assert [(nic.label, nic.gbps, nic.up) for nic in machine.nics] == [
        ("ib0+mlx5_0", 100, True),
        ("eth1+rxe0", 100, True),
        ("eno1", 1, True),
        ("eth2", None, False),
    ]
    first, second, third, fourth = machine.gpus
    assert first.pcie_path == ("pci0000:00", "0000:01:00.0")
    assert [(gpu.pcie_generation, gpu.pcie_width) for gpu in (first, second)] == [(3, 8), (4, 16)]
    distances = [first.distance(second), third.distance(fourth), first.distance(third)]
    assert [distance.name for distance in distances] == ["PIX", "NODE", "SYS"]
    assert (fourth.name, fourth.uuid, fourth.cpus) == ("NVIDIA Model A", "GPU-cc44", "4-7")
    assert (machine.notes, library.users) == ((), 0)


@pytest.mark.parametrize(
    ("value", "shown", "links"),
    [
        ("3,0,2", "c1 0a 81", {(0, 2): 1}),
        (" 1 , 0 ,", "0b 0a", {(0, 1): 2}),
        ("", "", {}),
        ("-1", "", {}),
        ("NoDevFiles", "", {}),
        ("0,2,-1,1", "0a 81", {}),
        ("0,4,1", "0a", {}),
        ("2gpu,0", "81 0a", {}),
        ("1,1", "", {}),
        ("GPU-cc44,GPU-b", "c1 81", {(0, 1): 1}),
        ("GPU-bb,GPU-aa,GPU-cc", "81", {}),
    ],
)
def test_cuda_visible_devices(install, sockets, monkeypatch, value, shown, links):
    install(four_cards())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    machine = topo.discover(sysfs=sockets)
    assert (buses(machine), lanes_of(machine)) == (shown, links)
    assert [gpu.index for gpu in machine.gpus] == list(range(len(machine.gpus)))
    assert "CUDA_VISIBLE_DEVICES" in machine.notes[0]


def test_the_fastest_gpu_comes_first_unless_the_order_is_the_bus(install, sockets, monkeypatch):
    install([Card("0a", "GPU-a"), Card("0b", "GPU-b", "NVIDIA Model B", cores=200)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    guessed = topo.discover(sysfs=sockets)
    assert buses(guessed) == "0b"
    assert "guess" in guessed.notes[0]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert buses(topo.discover(sysfs=sockets)) == "0a"


@pytest.mark.parametrize("value", ["MIG-e2", "MIG-GPU-aa22/1/0", "MIG-e1,MIG-e2"])
def test_a_mig_instance_is_its_gpu_without_nvlinks(install, sockets, monkeypatch, value):
    cards = four_cards()
    cards[1].instances = ["MIG-e1", "MIG-e2"]
    install(cards)
    assert lanes_of(topo.discover(sysfs=sockets)) == {(2, 3): 1}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert buses(topo.discover(sysfs=sockets)) == "0b"


@pytest.mark.parametrize("knows_remote_types", [True, False])
def test_switches_are_told_from_gpus_outside_the_container(install, tmp_path, knows_remote_types):
    SysfsTree(tmp_path).pci("pci0000:e0/0000:e1:00.0", **{"class": "0x068000"})
    lanes = [SWITCH, SWITCH, None, "e1", "77"]
    install([Card("0a", "GPU-a", lanes=lanes)], knows_remote_types=knows_remote_types)
    assert lanes_of(topo.discover(sysfs=tmp_path)) == {(0, None): 3}


def test_a_bare_sysfs_and_a_lost_gpu(install, tmp_path):
    cards = four_cards()
    cards[0].nodes, cards[1].nodes, cards[3].lost = 0b100, 0b11, True
    install(cards)
    machine = topo.discover(sysfs=tmp_path / "missing")
    assert machine.setting() == (
        "v1;gpu=0000:0a:00.0,2,0,;gpu=0000:0b:00.0,-1,0,;gpu=0000:81:00.0,-1,0,;link=0-1:2"
    )
    assert "GPU 3 is left out" in machine.notes[0]
    assert "sysfs" in machine.notes[1]


def test_without_a_driver_there_are_still_nics(install, sockets, capsys):
    install([]).nvmlInit = lambda: refuse(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    machine = topo.discover(sysfs=sockets)
    assert (len(machine.gpus), len(machine.nics), len(machine.numa_nodes)) == (0, 4, 2)
    assert "Driver Not Loaded" in machine.notes[0]
    assert (topo.core_setting(), capsys.readouterr().err) == ("", "")


def test_a_name_with_separators_stays_out_of_the_setting(install, tmp_path):
    tree = two_sockets(tmp_path)
    tree.member("net", "x;link=0-3", (tmp_path / "bus/pci/devices/0000:0c:00.0").resolve())
    install(four_cards()[:1])
    assert topo.discover(sysfs=tmp_path).setting() == "v1;gpu=0000:0a:00.0,0,0,ib0+mlx5_0"


OVERLAY = """<system version="1">
  <cpu numaid="0"><pci busid="0000:c1:00.0"/><pci busid="0000:55:00.0" class="0x030200"/></cpu>
  <cpu numaid="1" affinity="00000f00">
    <pci busid="ffff:ff:01.0">
      <pci busid="0000:0c:00.0"/>
      <pci busid="0000:81:00.0">
        <gpu><nvlink target="0000:ee:00.0" count="6" tclass="0x068000"/></gpu>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="2"><nic><net name="eth1"/></nic></cpu>
</system>"""


def test_nccl_topo_file_moves_what_it_names(install, sockets, save, monkeypatch):
    install(four_cards())
    monkeypatch.setenv("NCCL_TOPO_FILE", str(save(OVERLAY)))
    machine = topo.discover(sysfs=sockets)
    assert [(gpu.numa_node, gpu.cpus) for gpu in machine.gpus[1:]] == [
        (0, "0-3"),
        (1, "8-11"),
        (0, "0-3"),
    ]
    assert [nic.numa_node for nic in machine.nics[:2]] == [1, 2]
    assert machine.nearest_nics(machine.gpus[2]) == machine.nics[:1]
    assert lanes_of(machine) == {(0, 1): 2, (2, None): 6}
    assert "places 4 of the 8" in machine.notes[0]


@pytest.mark.parametrize("text", [OVERLAY[:90], MESH, None], ids=["cut", "matrix", "missing"])
def test_a_bad_nccl_topo_file_is_a_warning(install, save, monkeypatch, capsys, text):
    install(four_cards())
    plain = topo.core_setting()
    path = save(text) if text else "/no/such.xml"
    monkeypatch.setenv("NCCL_TOPO_FILE", str(path))
    assert topo.core_setting() == topo.core_setting() == plain
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"ACCL warning: NCCL_TOPO_FILE={path} is ignored: ")


def test_the_setting_comes_from_the_first_source_that_is_set(install, save, monkeypatch):
    library = install(four_cards())
    assert topo.core_setting() == topo.core_setting()
    assert (topo.core_setting().count("gpu="), library.starts) == (4, 1)
    everything = topo.core_setting()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert (
        topo.core_setting() == everything
    )  # Other ranks are on the GPUs that this one cannot see.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert topo.core_setting() == ""
    monkeypatch.setenv("ACCL_TOPO_FILE", str(save(MESH)))
    assert topo.core_setting().startswith("v1;assumed;gpu=,0,0,mlx5_0;")
    monkeypatch.setenv("ACCL_MACHINE", "v1;gpu=,-1,0,")
    assert topo.core_setting() == "v1;gpu=,-1,0,"


@pytest.mark.parametrize(
    ("text", "message"), [(MESH[:200], "line 4"), ("<system><cpu numaid='0'/></system>", "no GPU")]
)
def test_a_bad_accl_topo_file_is_an_error(save, monkeypatch, text, message):
    monkeypatch.setenv("ACCL_TOPO_FILE", str(path := save(text)))
    with pytest.raises(InvalidArgumentError, match=f"^ACCL_TOPO_FILE={path}: .*{message}"):
        topo.core_setting()


def test_a_surprise_in_discovery_does_not_stop_a_job(install, capsys):
    install([None])
    assert topo.core_setting() == ""
    assert "cannot discover" in capsys.readouterr().err


def test_this_machine_is_discovered_without_cuda_or_torch():
    script = (
        "import sys; from accl import topo\n"
        "assert topo.core_setting() == topo.discover().setting()\n"
        "assert not {'torch', 'cupy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
