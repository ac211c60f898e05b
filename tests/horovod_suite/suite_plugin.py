"""A pytest plugin for each rank that runs one of Horovod's files. It records every outcome."""

import contextlib
import json
import os
import sys
import types
import unittest
from pathlib import Path
from unittest import mock

import pytest
from packaging.version import parse

import accl
from accl import launcher
from accl.horovod import _job
from accl.horovod.common import basics

_outcomes = {}


def _module(name, **members):
    parent = name.rpartition(".")[0]
    if parent.startswith("horovod.runner") and parent not in sys.modules:
        _module(parent)
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members, __path__=[])
    return module


@contextlib.contextmanager
def _environment(**variables):
    with mock.patch.dict(os.environ, variables):
        yield


def pytest_configure(config):
    """Stands in for the private helpers of Horovod that its tests import."""
    launch = launcher.detect()
    _module("horovod.runner.util.threads", in_thread=None)
    _module(
        "horovod.runner.common.util.env", get_env_rank_and_size=lambda: (launch.rank, launch.size)
    )
    _module(
        "horovod.common.util",
        env=_environment,
        is_version_greater_equal_than=lambda have, want: parse(have) >= parse(want),
    )
    # NumPy 2 would round a tolerance of 1e-8 to 0 to compare it with an error of type float16.
    is_less = unittest.TestCase.assertLess
    unittest.TestCase.assertLess = lambda self, a, b, msg=None: is_less(self, float(a), b, msg)
    source = Path(config.args[0]).read_text()
    if "adasum" in Path(config.args[0]).name:
        basics.mpi_enabled = lambda: True  # Horovod has Adasum only with MPI, so these tests ask.
    if "horovod.torch" in source:
        import torch

        # Tests try each of torch's optimizers on a bias, which this newer one refuses.
        torch.optim.Muon.__module__ = "left_out"
    if "horovod.tensorflow" in source:
        import horovod.tensorflow as hvd
        import tensorflow as tf

        hvd.util = _module("horovod.tensorflow.util", _executing_eagerly=tf.executing_eagerly)
        hvd.gpu_available = lambda framework: bool(tf.config.list_physical_devices("GPU"))
        hvd._executing_eagerly = tf.executing_eagerly
        hvd.mpi_ops._basics = types.SimpleNamespace(
            _get_process_set_ids_and_ranks=lambda: {
                number: list(ranks) for number, ranks in _job.current().members.items()
            }
        )


@pytest.fixture(scope="session")
def referee():
    with accl.Communicator.from_env(name="suite", timeout=300) as comm:
        yield comm


@pytest.fixture(autouse=True)
def in_step(request, referee):
    """A test that ends differently on the ranks may leave calls behind, so the job starts anew."""
    yield
    verdicts = referee.all_gather_object(_outcomes.get(request.node.nodeid, ["passed"])[0])
    if len(set(verdicts)) > 1 and "failed" in verdicts:
        basics.shutdown()
        basics.init()


def _record(report):
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        text = crash.message if crash else str(report.longrepr).strip().splitlines()[-1]
        _outcomes[report.nodeid] = ["failed", text, str(report.longrepr)]
    elif report.skipped:
        _outcomes.setdefault(
            report.nodeid, ["skipped", report.longrepr[2].removeprefix("Skipped: ")]
        )
    elif report.when == "call":
        _outcomes.setdefault(report.nodeid, ["passed", ""])


pytest_runtest_logreport = _record


def pytest_collectreport(report):
    if not report.passed:
        _record(report)


def pytest_sessionfinish(session):
    Path(f"outcomes-{launcher.detect().rank}.json").write_text(json.dumps(_outcomes))
    session.exitstatus = 0  # Or mpirun would end the ranks that have not written theirs.
