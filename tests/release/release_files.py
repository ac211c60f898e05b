"""Where the files of release 0.1.0 are, and the commands and the job that wrote them."""

import argparse
import contextlib
import json
from pathlib import Path

import numpy as np

import accl
from ranks import Ranks

STORED = Path(__file__).with_name("0.1.0")
SAMPLES = STORED / "samples"  # From that release's own tests, for tests that edit a file.
LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo"}

PLAN = "plan all_reduce --gpus 0,1,2,4,5 --bytes 1G --json --topo"
DOCTOR = "doctor --np 2 --no-torch --seconds 0.1 --json"
DOCTOR_SETTINGS = {"ACCL_TRANSPORT": "tcp", "ACCL_ALGOO": "ring"}  # For links, and a finding.
SWEEP = "bench all_reduce --np 2 -b 1K -e 1K -n 2 --repeats 1 --against mpi -J"
TRAINING = "--save-every 3 --checkpoint"


def stored(name):
    return json.loads((STORED / name).read_text())


def lost_keys(old, new, path=""):
    """The keys of `old` that `new` lacks, or holds with another type. Null fits any type."""
    if old is None or new is None:
        return []
    if type(old) is not type(new) and {type(old), type(new)} != {int, float}:
        return [path]
    if isinstance(old, dict):
        lost = [f"{path}.{key}" for key in old if key not in new]
        shared = [key for key in old if key in new]
        return lost + [one for k in shared for one in lost_keys(old[k], new[k], f"{path}.{k}")]
    if isinstance(old, list):  # Each entry needs a match, in any place.
        choices = ([lost_keys(one, other, f"{path}[]") for other in new] for one in old)
        return sorted({key for found in choices for key in min(found, key=len, default=[path])})
    return []


def flags_of(parser, command=""):
    found = {command: [flag for action in parser._actions for flag in action.option_strings]}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                found |= flags_of(inner, f"{command} {name}".strip())
    return found


def _disagree(me):
    array = np.ones(4, np.float32)
    with accl.Communicator.from_env(timeout=60) as comm:
        comm.broadcast(array, root=1)
        if pair := comm.split(0 if me.rank else None, name="pair"):
            (pair.recv if pair.rank else pair.send)(array, 1 - pair.rank, tag=7)
            pair.close()
        with contextlib.suppress(accl.MismatchError):
            comm.all_reduce(np.ones(5 if me.rank == 2 else 4, np.float32))


def run_failing_job(folder):
    """Three ranks on two hosts, which leave their records and traces in `folder`."""
    env = LOOPBACK | {"ACCL_DUMP_DIR": str(folder), "ACCL_TRACE_DIR": str(folder)}
    with Ranks(3, lambda rank: env | {"NCCL_HOSTID": "aab"[rank]}) as ranks:
        ranks.run(_disagree)
        assert [outcome.exit_code for outcome in ranks.exit()] == [0, 0, 0]
