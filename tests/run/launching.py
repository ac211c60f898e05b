"""Runs a job's command on loopback, within a time limit."""

import os
import subprocess

from ranks import free_port


def launch(*command, **options):
    """Returns the lines that it printed. A variable given as None is unset."""
    return complete(*command, **options).stdout.splitlines()


def complete(*command, seconds=100, cwd=None, **env):
    port = str(free_port())
    env = {
        **os.environ,
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
        **dict.fromkeys(["MASTER_ADDR", "PET_MASTER_ADDR"], "127.0.0.1"),
        **dict.fromkeys(["MASTER_PORT", "PET_MASTER_PORT"], port),
        **env,
    }
    # `timeout` asks the launcher to end its ranks, and then signals the whole process group.
    result = subprocess.run(
        ["timeout", "--kill-after=20", str(seconds), *command],
        cwd=cwd,
        env={name: value for name, value in env.items() if value is not None},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result
