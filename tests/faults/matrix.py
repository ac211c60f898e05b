"""Runs a scenario in many cells at once. A cell is a front end, a kind of memory and a transport.

    @scenario()
    def test_sum(cell):                    # Once for host memory and, marked `gpu`, once for CUDA.
        cell.begin().run("check_sum")

By default a scenario runs in enough cells to use each front end and each transport once.
FAULT_MATRIX selects cells by a pattern instead: '*' is all of them, and 'torch-tcp' is one.
"""

import contextlib
import fnmatch
import inspect
import itertools
import os
import traceback
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from cells import LAYOUTS, Cell

FRONTS = ("communicator", "torch", "dropin")
MEMORIES = ("host", "cuda")
PATTERN = os.environ.get("FAULT_MATRIX")


def choose(name, fronts, transports):
    if PATTERN:
        pairs = itertools.product(fronts, transports)
        return [pair for pair in pairs if fnmatch.fnmatch("-".join(pair), PATTERN)]
    shift = zlib.crc32(name.encode())
    return [
        (fronts[index % len(fronts)], transports[(index + shift) % len(transports)])
        for index in range(max(len(fronts), len(transports)))
    ]


def _run(body, cell, arguments):
    with cell, contextlib.ExitStack() as cell.clean_up:
        try:
            body(cell, **arguments)
            cell.release()
        except Exception:
            return f"=== {cell.front}-{cell.transport}\n{traceback.format_exc()}"
    return None


def scenario(fronts=FRONTS, memories=MEMORIES, transports=tuple(LAYOUTS), at_once=12):
    """The arguments leave out the cells in which the scenario has no meaning."""

    def decorate(body):
        def test(request, testbed, memory, **arguments):
            usable = [one for one in transports if memory == "cuda" or one != "peer"]
            pairs = choose(request.node.name, fronts, usable)
            if not pairs:
                pytest.skip(f"no cell matches FAULT_MATRIX={PATTERN}")
            cells = [Cell(front, memory, transport, *testbed) for front, transport in pairs]
            with ThreadPoolExecutor(at_once) as threads:
                failures = list(threads.map(lambda cell: _run(body, cell, arguments), cells))
            if any(failures):
                pytest.fail("\n".join(filter(None, failures)), pytrace=False)

        own = list(inspect.signature(test).parameters.values())[:3]
        _, *others = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature([*own, *others])
        test.__name__ = body.__name__
        marked = [pytest.param(one, marks=[pytest.mark.gpu] * (one == "cuda")) for one in memories]
        return pytest.mark.slow(pytest.mark.parametrize("memory", marked)(test))

    return decorate
