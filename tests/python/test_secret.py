"""The job's secret as a setting, and the OpenSSL that proves it."""

import os
import subprocess
import sys

import pytest

import accl
from accl import cli
from ranks import free_port

SECRET = "feedface00feedface01feedface0203"

TWO_RANKS = """
import ctypes, sys, threading, time
import numpy as np
import accl

def rank(number):
    time.sleep(0.3 * (number == 0 and "early" in sys.argv))
    try:
        comm = accl.Communicator(id, number, 2, timeout=20)
        comm.all_reduce(arrays[number])
        if sys.argv[1:] == ["dump"]:
            print(accl.dump())
        comm.close()
    except accl.Error as error:
        print(error)

if sys.argv[1:2] == ["load"]:
    ctypes.CDLL(sys.argv[2], ctypes.RTLD_GLOBAL)
id, arrays = accl.unique_id(), np.ones((2, 1 << 18))
if sys.argv[1:2] == ["early"]:
    id = accl._core.derive_id(sys.argv[2], "127.0.0.1", int(sys.argv[2]))
threads = [threading.Thread(target=rank, args=(number,)) for number in range(2)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
print("sum", arrays.min())
"""


def run_two_ranks(*arguments, **env):
    environment = {**os.environ, "NCCL_SOCKET_IFNAME": "lo", **env}
    command = [sys.executable, "-c", TWO_RANKS, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def build_library(path, source):
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True, timeout=60)
    return str(path)


def test_it_is_in_no_log_dump_or_listing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ACCL_SECRET", SECRET)
    folders = {"ACCL_DUMP_DIR": str(tmp_path), "ACCL_TRACE_DIR": str(tmp_path)}
    said = run_two_ranks("dump", ACCL_TRANSPORT="tcp", ACCL_LOG="info", **folders)
    assert "with TLS 1.3" in said
    assert "sum 2.0" in said
    cli.main(["info"])
    info = capsys.readouterr().out
    assert "ACCL_SECRET=(set)" in info
    files = [path.read_text(errors="replace") for path in tmp_path.iterdir()]
    assert files
    assert SECRET not in "".join([said, info, accl.setting("ACCL_SECRET"), *files])


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (None, "cannot be read: No such file"),
        (b" \n", "is empty"),
        (b"x" * 5000, "is longer than 4096 bytes"),
        (b"something else entirely", "give different secrets"),
    ],
    ids=["missing", "empty", "long", "other"],
)
def test_a_bad_file_is_an_error_that_shows_no_secret(tmp_path, monkeypatch, contents, complaint):
    path = tmp_path / SECRET  # As if the secret itself were in the wrong variable.
    if contents is not None:
        path.write_bytes(contents)
    monkeypatch.setenv("ACCL_SECRET", SECRET)
    monkeypatch.setenv("ACCL_SECRET_FILE", str(path))
    with pytest.raises(accl.InvalidArgumentError, match=complaint) as raised:
        accl.list_settings()
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("value", "ports", "complaint"),
    [
        ("head", "", None),
        ("fd00::1", "", None),
        ("[fd00::1]:41000", "5000-5008", None),
        ("head:41007,41003", "5000-5001", None),
        ("None", "", None),
        ("head:", "", "is not valid"),
        (":41000", "5000-5001", "is not valid"),
        ("head:70000", "5000-5001", "is not valid"),
        ("head:41000", "", "ACCL_PORT_RANGE must say"),
        ("head:65535", "5000-5001", "has no room for 2 ports"),
        ("head:1,2", "5000-5002", "lists 2 ports, and ACCL_PORT_RANGE has 3"),
    ],
)
def test_what_can_be_advertised(monkeypatch, value, ports, complaint):
    monkeypatch.setenv("ACCL_ADVERTISE", value)
    monkeypatch.setenv("ACCL_PORT_RANGE", ports)
    if complaint is None:
        assert value in [row.value for row in accl.list_settings()]
    else:
        with pytest.raises(accl.InvalidArgumentError, match=complaint):
            accl.list_settings()


@pytest.mark.parametrize("name", ["ACCL_SECRET", "ACCL_SECRET_FILE"])
def test_an_empty_secret_is_refused(monkeypatch, name):
    monkeypatch.setenv(name, "")
    with pytest.raises(accl.InvalidArgumentError, match=f"{name} is set but empty"):
        accl.list_settings()


@pytest.fixture(scope="module")
def no_openssl(tmp_path_factory):
    hider = """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <string.h>
        void* dlopen(const char* file, int mode) {
          void* (*real)(const char*, int) = dlsym(RTLD_NEXT, "dlopen");
          return real(file && strstr(file, "libssl.so") ? "libssl.so.absent" : file, mode);
        }"""
    return {"LD_PRELOAD": build_library(tmp_path_factory.mktemp("ssl") / "hider.so", hider)}


def test_without_openssl_a_rank_may_come_before_rank_0(no_openssl):
    assert "sum 2.0" in run_two_ranks("early", str(free_port()), **no_openssl)


def test_a_rank_0_without_openssl_is_named_at_both_ends(no_openssl):
    script = """
import accl
id = accl.unique_id()
print(id.hex(), flush=True)
accl.Communicator(id, 0, 2, timeout=2)
"""
    env = {**os.environ, "NCCL_SOCKET_IFNAME": "lo", **no_openssl}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=env, **pipes) as first:
        id = bytearray.fromhex(first.stdout.readline())
        id[23] ^= 1  # The name of its Unix socket, which leaves only TCP, as on another host.
        with pytest.raises(accl.MismatchError, match="it cannot load OpenSSL"):
            accl.Communicator(bytes(id), 1, 2, timeout=20)
        last_line = first.communicate(timeout=30)[1].splitlines()[-1]
    assert "rank 1 did not join; a caller at 127.0.0.1 was refused" in last_line
    assert "cannot load OpenSSL" in last_line


def test_without_openssl_one_host_works_and_tcp_refuses(no_openssl):
    env = {**no_openssl, "ACCL_SECRET": SECRET}
    assert "sum 2.0" in run_two_ranks(**env)
    said = run_two_ranks(ACCL_TRANSPORT="tcp", **env)
    assert said.count("cannot load OpenSSL") == 2
    assert "sum 1.0" in said


def test_another_tls_librarys_global_symbols_are_not_taken_for_openssls(tmp_path):
    source = "void abort(void); void EVP_sha256(void) {} void BIO_ctrl(void) { abort(); }"
    rival = build_library(tmp_path / "rival.so", source)
    assert "sum 2.0" in run_two_ranks("load", rival, ACCL_TRANSPORT="tcp", ACCL_ENCRYPT="1")
