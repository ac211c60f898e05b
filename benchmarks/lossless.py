"""Lossless compression on real tensors and on random bits, beside ACCL_LOSSLESS=0.

    python benchmarks/lossless.py make FOLDER      once; it needs transformers
    torchrun ... benchmarks/lossless.py run FOLDER --gbit 10      on two hosts, a rank on each
    python benchmarks/lossless.py emulate FOLDER 1 10 25          both, on test hosts, as root

The tensors are distilgpt2's: its weights as bfloat16, and each rank's float32 gradients from a
batch of its own under bfloat16 autocast. They are sampled evenly from the whole model.
"""

import argparse
import functools
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

import accl

BYTES = 32 << 20
TEST_HOSTS = Path(__file__).parents[1] / "tools" / "test-hosts"


def sample(array: np.ndarray) -> np.ndarray:
    rows = array[: array.size - array.size % 65536].reshape(-1, 65536)
    return rows[np.linspace(0, len(rows) - 1, BYTES // rows[0].nbytes).astype(int)].ravel()


def make(folder: Path) -> None:
    from pydoc_data.topics import topics

    import torch
    from transformers import AutoTokenizer, GPT2LMHeadModel

    name = "distilbert/distilgpt2"
    model = GPT2LMHeadModel.from_pretrained(name).train()
    text = " ".join(topics["specialnames"].split())
    tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    folder.mkdir(parents=True, exist_ok=True)
    weights = torch.cat([one.detach().flatten() for one in model.parameters()])
    np.save(folder / "weights", sample(weights.bfloat16().view(torch.int16).numpy()))
    for rank, batch in enumerate(torch.tensor(tokens[:64]).view(2, 1, -1)):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        gradients = torch.cat([one.grad.flatten() for one in model.parameters()])
        np.save(folder / f"gradients{rank}", sample(gradients.numpy()))


def make_calls(folder: Path, rank: int) -> dict[str, tuple[str, np.ndarray, np.ndarray]]:
    """Each call's collective, input and output. Uncompressed, a host sends its input's size."""
    weights = np.load(folder / "weights.npy").reshape(2, -1)
    gradients = np.load(folder / f"gradients{rank}.npy")
    bits = np.random.default_rng(rank).integers(0, 1 << 32, BYTES // 4, np.uint32)
    return {
        "bf16 weights": ("all_gather", weights[rank], np.empty_like(weights)),
        "fp32 gradients": ("all_reduce", gradients, np.empty_like(gradients)),
        "random bits": ("all_reduce", bits, np.empty_like(bits)),
    }


def saved_bytes() -> int:
    return sum(peer["saved_bytes"] for peer in accl.stats()["peers"])


def run(folder: Path, gbit: float, rounds: int) -> None:
    rank = int(os.environ["RANK"])
    calls = make_calls(folder, rank)
    times = {(name, mode): [] for name in calls for mode in ("0", "auto")}
    shares = {name: [] for name in calls}
    results = {}
    for mode in ("0", "auto") * rounds:
        os.environ["ACCL_LOSSLESS"] = mode
        with accl.Communicator.from_env() as comm:
            for name, (collective, array, result) in calls.items():
                call = functools.partial(getattr(comm, collective), array, out=result)
                # Lets connections open, and their number settle.
                start = time.perf_counter()
                while comm.all_reduce(time.perf_counter() - start, "max") < 0.3:
                    call()
                before = saved_bytes()
                for _ in range(5):
                    comm.barrier()
                    start = time.perf_counter()
                    call()
                    times[name, mode].append(comm.all_reduce(time.perf_counter() - start, "max"))
                if results.setdefault(name, result.tobytes()) != result.tobytes():
                    sys.exit(f"{name} gave other bits with ACCL_LOSSLESS={mode}")
                if mode == "auto":
                    shares[name].append(1 - (saved_bytes() - before) / (5 * array.nbytes))
        del comm, call  # The setting lasts for as long as their connections.
    for name, (collective, array, _) in calls.items() if rank == 0 else ():
        off, on = (median(times[name, mode]) for mode in ("0", "auto"))
        limit = array.nbytes * 8 / (gbit * 1e9)
        print(
            f"{gbit:4g} Gbit/s  {collective} of {name:14}  of the wire's limit: "
            f"off {limit / off:.2f}, auto {limit / on:.2f}; auto over off {off / on:.2f}; "
            f"size {median(shares[name]):.2f}"
        )


def emulate(folder: Path, gbit: float, rounds: int) -> None:
    common = os.environ | {
        "TEST_HOSTS_PREFIX": "lossless",
        "NCCL_SOCKET_IFNAME": "eth0",
        "MASTER_ADDR": "198.18.0.1",
        "MASTER_PORT": "29500",
        "WORLD_SIZE": "2",
    }
    subprocess.run([TEST_HOSTS, "up", "2", f"{gbit}gbit"], env=common, check=True)
    try:
        words = [sys.executable, __file__, f"--rounds={rounds}", "run", folder, f"--gbit={gbit}"]
        ranks = [
            subprocess.Popen(
                ["ip", "netns", "exec", f"lossless{rank}", *words], env=common | {"RANK": str(rank)}
            )
            for rank in range(2)
        ]
        if {rank.wait() for rank in ranks} != {0}:
            sys.exit("a rank failed")
    finally:
        subprocess.run([TEST_HOSTS, "down"], env=common, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    steps = parser.add_subparsers(dest="step", required=True)
    parsers = {name: steps.add_parser(name) for name in ("make", "run", "emulate")}
    for one in parsers.values():
        one.add_argument("folder", type=Path)
    parsers["run"].add_argument("--gbit", type=float, required=True, help="the wire's rate")
    parsers["emulate"].add_argument("gbits", type=float, nargs="+")
    given = parser.parse_args()
    if given.step == "make":
        make(given.folder)
    elif given.step == "run":
        run(given.folder, given.gbit, given.rounds)
    else:
        if not (given.folder / "gradients1.npy").exists():
            make(given.folder)
        for gbit in given.gbits:
            emulate(given.folder, gbit, given.rounds)


if __name__ == "__main__":
    main()
