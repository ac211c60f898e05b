"""Runs the native test programs on Soft-RoCE and Soft-iWARP, in one boot of a guest for each."""

import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / str(sys.implementation.cache_tag) / "tests"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rdma-vm"
RDMA_TESTS = BUILD / "rdma" / "accl_rdma_tests"
PLUGIN_TESTS = BUILD / "plugin" / "accl_plugin_tests"
DRIVERS = ["rxe", "siw"]
GUEST_SECONDS = 600

RDMA = shlex.quote(str(RDMA_TESTS))
PLUGIN = shlex.quote(str(PLUGIN_TESTS))
ON_NETWORK = "--source-file='*conformance*' --subcase=network"


def without(library: str) -> str:
    """The loader stops at the first file of that name, even an empty one."""
    folder = f"/tmp/without-{library}"
    return (
        f"mkdir {folder}; touch {folder}/{library}.so.1; "
        f"LD_LIBRARY_PATH={folder} {RDMA} --no-spy --no-skip --test-case='without {library}'"
    )


def steps(driver: str) -> dict[str, str]:
    # eRDMA's standard mode is iWARP. Its compatible mode is RoCE, which is tried out of band.
    mode = "NCCL_IB_GID_INDEX=1" if driver == "rxe" else ""
    return {
        "conformance": f"ACCL_TRANSPORT=rdma {RDMA} {ON_NETWORK}",
        "collectives": f"{RDMA} --source-file='*collectives*'",
        "as eRDMA": f"ACCL_TRANSPORT=rdma {mode} {RDMA} --as-erdma --subcase-exclude=shm "
        "--source-file='*conformance*,*collectives*' --test-case-exclude='*killed*,*aborted*'",
        "while leaving TCP": f"ACCL_TRANSPORT=auto {RDMA} {ON_NETWORK} "
        "--test-case='*order*,random*,*closes*'",
        "cost": f"{RDMA} --source-file='*cost*'",
        "failures": f"{RDMA} --source-file='*failure*'",
        "GPUDirect": f"{RDMA} --source-file='*gpu*'",
        "plugin": f"ACCL_TRANSPORT=rdma {PLUGIN}",
        "without libibverbs": without("libibverbs"),
        "without librdmacm": without("librdmacm"),
        # These two leave the guest changed.
        "selection": f"{RDMA} --source-file='*selection*'",
        "port goes down": f"{RDMA} --no-skip --test-case='a port that goes down*'",
    }


def boot(driver: str) -> str:
    script = "".join(
        f"echo '<<{name}>>'; ({command} --no-colors) 2>&1; echo \"<<{name}: $?>>\"\n"
        for name, command in steps(driver).items()
    )
    kept = {name: os.environ[name] for name in ("HOME", "XDG_CACHE_HOME") if name in os.environ}
    return subprocess.run(
        [ROOT / "tools" / "rdma-vm", driver, "bash", "-c", script],
        env={
            **kept,
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "RDMA_VM_TIMEOUT": str(GUEST_SECONDS),
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        timeout=GUEST_SECONDS + 30,
        check=False,
    ).stdout


@pytest.fixture(scope="module")
def transcripts() -> dict[str, str]:
    if not (CACHE / "vmlinuz").exists():
        pytest.skip("needs `tools/rdma-vm setup`")
    if not RDMA_TESTS.exists():
        pytest.skip("needs a build with rdma-core's headers and -DACCL_BUILD_TESTS=ON")
    with ThreadPoolExecutor() as guests:
        return dict(zip(DRIVERS, guests.map(boot, DRIVERS), strict=True))


@pytest.mark.parametrize("step", steps("rxe"))
@pytest.mark.parametrize("driver", DRIVERS)
def test_in_guest(transcripts: dict[str, str], driver: str, step: str) -> None:
    found = re.search(rf"<<{step}>>(.*)<<{step}: (\d+)>>", transcripts[driver], re.DOTALL)
    assert found, f"the guest did not finish this step:\n{transcripts[driver][-4000:]}"
    output, status = found.groups()
    assert status == "0", output
    assert re.search(r"assertions: +[1-9]", output), output
