"""NCCL's variables mean what they mean in NCCL, wherever NCCL would find them."""

import os
import shutil
import subprocess
import sys

import pytest

import accl
from places import Place, assert_works


@pytest.mark.parametrize(
    ("name", "text", "meaning", "warns"),
    [
        ("NCCL_SOCKET_FAMILY", "IPv4", "", True),
        ("NCCL_SOCKET_FAMILY", "AF_INET", "af_inet", False),
        ("NCCL_SOCKET_IFNAME", "^", "", True),
        ("NCCL_IB_GID_INDEX", "auto", "0", True),
        ("NCCL_IB_GID_INDEX", "3 # RoCE v2", "3", True),
        ("NCCL_IB_TC", "0x60", "96", False),
        ("NCCL_IB_TIMEOUT", "9" * 30, "20", True),
        ("NCCL_P2P_DISABLE", '"1"', "0", True),
        ("NCCL_P2P_DISABLE", "2", "0", True),
        ("NCCL_P2P_DISABLE", "1", "1", False),
        ("NCCL_SHM_DISABLE", "true", "0", True),
        ("NCCL_IB_DISABLE", "2", "1", True),
    ],
)
def test_what_nccl_lets_pass_gets_a_warning_at_most(name, text, meaning, warns, monkeypatch, capfd):
    monkeypatch.setenv(name, text)
    assert accl.setting(name) == meaning
    accl.list_settings()
    assert (f"{name}={text}" in capfd.readouterr().err) == warns


def join_with(me, settings):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings[me.rank].items():
            patch.setenv(name, value)
        with accl.Communicator.from_env(timeout=20) as comm:
            assert_works(comm, Place("cpu"))


def test_ranks_start_with_settings_that_are_odd_or_differ(shared_ranks):
    odd = {"NCCL_SOCKET_FAMILY": "IPv4", "NCCL_IB_GID_INDEX": "auto", "NCCL_P2P_DISABLE": '"1"'}
    strict = {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
    shared_ranks(2, NCCL_SOCKET_IFNAME="lo").run(join_with, [odd, strict])


NAMES = ("NCCL_IB_TC", "NCCL_IB_SL", "NCCL_IB_HCA")


def test_the_users_file_is_read_and_the_environment_overrides_it(tmp_path, monkeypatch):
    (tmp_path / ".nccl.conf").write_text(
        "#NCCL_IB_TC=9\nNCCL_IB_TC=1\nNCCL_IB_TC=2\nNCCL_IB_SL=3\r\nNCCL_IB_HCA==mlx5_0"
    )
    (tmp_path / "other").write_text("NCCL_IB_SL=4\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert [accl.setting(name) for name in NAMES] == ["1", "3", "=mlx5_0"]
    monkeypatch.setenv("NCCL_IB_TC", "5")
    monkeypatch.setenv("NCCL_IB_SL", "")
    assert [accl.setting(name) for name in NAMES] == ["5", "", "=mlx5_0"]
    monkeypatch.delenv("NCCL_IB_SL")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "other"))
    assert [accl.setting(name) for name in NAMES] == ["5", "4", ""]


def test_the_systems_file_comes_last(tmp_path):
    if os.geteuid() != 0 or not shutil.which("unshare"):
        pytest.skip("needs root and unshare, to give a process its own /etc")
    (tmp_path / ".nccl.conf").write_text("NCCL_IB_TC=1\n")
    (tmp_path / "nccl.conf").write_text("NCCL_IB_TC=2\nNCCL_IB_SL=3\n")
    code = (
        "import accl, subprocess\n"
        f"subprocess.run(['mount', '--bind', {str(tmp_path)!r}, '/etc'], check=True)\n"
        f"print(*map(accl.setting, {NAMES[:2]}))"
    )
    command = ["unshare", "--mount", sys.executable, "-c", code]
    environment = {**os.environ, "HOME": str(tmp_path)}
    assert subprocess.check_output(command, env=environment, text=True, timeout=60) == "1 3\n"


def test_discovery_finds_the_topology_file_in_nccls_files(tmp_path, monkeypatch, capfd):
    (tmp_path / "conf").write_text(f"NCCL_TOPO_FILE={tmp_path}/absent.xml\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "conf"))
    from accl import topo

    topo.discover()
    assert "absent.xml is ignored" in capfd.readouterr().err
