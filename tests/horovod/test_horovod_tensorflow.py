"""TensorFlow and Keras. KERAS_BACKENDS chooses Keras's back ends, as in "jax"."""

import importlib.util
import os
import signal

import pytest

import horovod_cases

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TensorFlow"),
]


@pytest.fixture
def ranks_on(shared_ranks):
    # With one thread, a call that held it while it waited would deadlock.
    threads = {"TF_NUM_INTEROP_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1"}
    settings = {"ACCL_TIMEOUT": "60", "CUDA_VISIBLE_DEVICES": "", **threads}
    return lambda backend: shared_ranks(2, KERAS_BACKEND=backend, **settings)


@pytest.mark.parametrize("name", horovod_cases.names("hvd_tensorflow_cases"))
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_tensorflow(ranks_on, mode, name):
    ranks_on("tensorflow").run(horovod_cases.run, "hvd_tensorflow_cases", name, mode)


@pytest.mark.parametrize("name", horovod_cases.names("hvd_keras_cases"))
@pytest.mark.parametrize("backend", os.environ.get("KERAS_BACKENDS", "tensorflow torch").split())
def test_keras(ranks_on, backend, name, tmp_path):
    ranks_on(backend).run(horovod_cases.run, "hvd_keras_cases", name, tmp_path)


def in_a_session(me):
    import hvd_tensorflow_cases as cases

    cases.hvd.init()
    cases.in_a_session(me)


def test_a_session(ranks_on):
    ranks_on("tensorflow").run(in_a_session)


def allreduce_in_a_graph(me):
    from hvd_tensorflow_cases import hvd, tf

    hvd.init()
    tf.function(lambda: hvd.allreduce(1.0, name="loss"))()


def test_a_graph_names_a_dead_rank_and_its_process_can_exit(ranks_on):
    ranks = ranks_on("tensorflow")
    ranks.run(allreduce_in_a_graph)
    ranks.start(allreduce_in_a_graph, on=[0])
    ranks.signal(1, signal.SIGKILL)
    (outcome,) = ranks.collect([0], timeout=30)
    assert "allreduce of 'loss'" in outcome.error and "rank 1" in outcome.error
    assert ranks.exit([0], timeout=30)[0].exit_code == 0
