"""Each of two ranks runs each case, eagerly and in a tf.function."""

import functools
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import accl.horovod.tensorflow as hvd
from accl.horovod import _calls


def wrap(mode, function):
    return tf.function(function) if mode == "graph" else function


def both(shape, dtype=np.float32):
    return np.random.default_rng(0).integers(0, 4, (2, *shape)).astype(dtype)


def case_results(me, mode):
    def calls(x):
        return [
            hvd.allreduce(x, op=hvd.Sum, prescale_factor=2),
            *hvd.grouped_allreduce([x, x[0, 0]], op=hvd.Max),
            hvd.allgather(x[: me.rank]),
            hvd.broadcast(x, 1),
            hvd.reducescatter(x, op=hvd.Sum),
            *hvd.alltoall(x, [1, 2]),
        ]

    for dtype, width in ((tf.int32, 2), (tf.bfloat16, 20000), (tf.float32, 20000)):
        every = both((3, width), dtype.as_numpy_dtype)
        x = every.astype(np.float64)
        expected = [2 * x.sum(0), x.max(0), x.max(0)[0, 0], x[1, :1], x[1]]
        expected += [np.array_split(x.sum(0), 2)[me.rank]]
        expected += [np.concatenate(x[:, 1:] if me.rank else x[:, :1]), [me.rank + 1] * 2]
        results = wrap(mode, calls)(tf.constant(every[me.rank]))
        assert {result.dtype for result in results[:-1]} == {dtype}
        for result, reference in zip(results, expected, strict=True):
            assert_array_equal(
                result.numpy().astype(np.float64), np.array(reference, float), strict=True
            )


def case_no_copies_and_no_leak(me, mode):
    seen, start = [], _calls.start

    def spy(call, arrays, *args, **kwargs):
        seen.append((arrays[0].ctypes.data, start(call, arrays, *args, **kwargs)))
        return seen[-1][1]

    tensor = tf.random.uniform([1 << 20])
    call = wrap(mode, lambda x: hvd.allreduce(x))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_calls, "start", spy)
        result = call(tensor)
    ((address, pending),) = seen
    assert address == np.asarray(tensor).ctypes.data
    assert pending.request.outputs[0].ctypes.data == np.asarray(result).ctypes.data
    tracemalloc.start()
    for _ in range(20):
        call(tensor)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 5 * (4 << 20)


def case_gradients(me, mode):
    cases = [
        (hvd.allreduce, lambda x, r: tf.reduce_mean(x, 0), 1),
        (functools.partial(hvd.allreduce, op=hvd.Max), lambda x, r: tf.reduce_max(x, 0), 1),
        (functools.partial(hvd.allreduce, op=hvd.Product), lambda x, r: x[0] * x[1], 1),
        (hvd.allgather, lambda x, r: tf.concat([x[0], x[1]], 0), 0.5),
        (functools.partial(hvd.broadcast, root_rank=1), lambda x, r: x[1], 0.5),
        (hvd.alltoall, lambda x, r: tf.reshape(x[:, 2 * r : 2 * r + 2], [4, 3]), 1),
        (hvd.reducescatter, lambda x, r: tf.reduce_mean(x, 0)[2 * r : 2 * r + 2], 2),
    ]
    every = tf.constant(both((4, 3)))
    for call, reference, factor in cases:
        with tf.GradientTape() as tape:
            tape.watch(every)
            outputs = tf.stack([reference(every, rank) for rank in range(2)])
            weights = both(outputs.shape[1:])
            loss = outputs * weights
        expected = tape.gradient(loss, every)[me.rank] * factor

        def gradient(x, call=call, weights=weights):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = call(x) * weights[me.rank]
            return tape.gradient(loss, x)

        assert_allclose(wrap(mode, gradient)(every[me.rank]), expected)


def case_nested_functions_and_loops_keep_their_order(me, mode):
    """Calls without names, of one shape, whose inputs are ready in opposite orders."""

    def late(x, is_late):
        for _ in range(20 * is_late):
            x = tf.sqrt(x * x)
        return x

    first = tf.function(lambda x: hvd.allreduce(late(x, me.rank == 0), op=hvd.Sum))
    second = tf.function(lambda x: hvd.allreduce(late(x, me.rank == 1), op=hvd.Sum))

    def calls(a, b):
        total = first(a) + 10 * second(b)
        for step in tf.range(3.0):
            total += 100 * hvd.allreduce(step * a)
        return total

    a, b = tf.constant(1.0), tf.constant(2.0)
    with tf.GradientTape() as tape:
        tape.watch([a, b])
        total = wrap(mode, calls)(a, b)
    assert total == 342
    assert_allclose(tape.gradient(total, [a, b]), [302, 20], rtol=1e-5)


def case_names_in_any_order(me, mode):
    def calls():
        order = range(5) if me.rank and mode == "graph" else range(4, -1, -1)
        return {key: hvd.allreduce(float(key + me.rank), name=f"t{key}") for key in order}

    results = wrap(mode, calls)()
    assert {key: float(value) for key, value in results.items()} == {
        key: key + 0.5 for key in range(5)
    }


def case_tape(me, mode):
    table, scale, own, unused = (tf.Variable(tf.ones(shape)) for shape in ([4, 2], [], [], []))
    large = tf.Variable(tf.ones([1 << 20]))
    sources = {"table": table, "rest": [scale, own, unused, large]}
    choices = [{}, {"sparse_as_dense": True, "groups": [[scale, table]]}]
    choices += [{"compression": hvd.Compression.fp16, "gradient_predivide_factor": 2}]
    for options in choices:

        def gradients(options=options):
            with hvd.DistributedGradientTape(tf.GradientTape(), **options) as tape:
                rows = tf.reduce_sum(tf.gather(table, [3] + [0] * me.rank))
                loss = rows + (scale + own + tf.reduce_sum(large)) * (me.rank + 1)
            tape.register_local_source(own)
            return tape.gradient(loss, sources)

        found = wrap(mode, gradients)()
        assert isinstance(found["table"], tf.IndexedSlices) != ("sparse_as_dense" in options)
        assert_array_equal(tf.convert_to_tensor(found["table"])[:, 0], [0.5, 0, 0, 1])
        assert found["rest"][:3] == [1.5, (me.rank + 1) / 2, None]
        assert_array_equal(found["rest"][3], 1.5)


def case_variables_objects_and_join(me, mode):
    variables = [tf.Variable([me.rank]), keras.Variable(float(me.rank)), tf.Variable(me.rank == 1)]
    wrap(mode, lambda: hvd.broadcast_variables(variables, 1))()
    assert [int(np.sum(variable.numpy())) for variable in variables] == [1, 1, 1]
    assert hvd.allgather_object(me.rank) == [0, hvd.broadcast_object(me.rank, 1)]
    if me.rank:
        assert wrap(mode, lambda: hvd.allreduce(4.0))() == 2
    assert wrap(mode, lambda: hvd.join())() == 1
    wrap(mode, lambda: hvd.barrier())()


def case_sync_batch_norm(me, mode):
    whole = tf.constant(both((2, 5, 3)).reshape(4, 5, 3))
    weights = np.arange(60, dtype=np.float32).reshape(4, 5, 3) % 7
    part = slice(1, 4) if me.rank else slice(0, 1)
    if me.rank:  # Keras now names this rank's layers differently.
        hvd.SyncBatchNormalization()
    ours, theirs = hvd.SyncBatchNormalization(), keras.layers.BatchNormalization()

    def step(layer, x, weights):
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = layer(x, training=True)
            loss = output * weights
        return output, tape.gradient(loss, x)

    found = wrap(mode, lambda x: step(ours, x, weights[part]))(whole[part])
    for own, other in zip(found, step(theirs, whole, weights), strict=True):
        assert_allclose(own, other[part], atol=1e-4)
    assert_allclose(ours.moving_variance.numpy(), theirs.moving_variance.numpy(), rtol=1e-5)


def in_a_session(me):
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        weights = [v1.Variable(float(me.rank)) for _ in range(3)]
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1))
        step = optimizer.minimize(tf.add_n(weights) * me.rank)
        order = range(8) if me.rank else range(7, -1, -1)
        sums = {key: hvd.allreduce(key, op=hvd.Sum, name=f"t{key}") for key in order}
        hooks = [hvd.BroadcastGlobalVariablesHook(1)]
        with v1.train.MonitoredTrainingSession(hooks=hooks) as session:
            assert session.run(sums) == {key: 2 * key for key in order}
            session.run(step)
            assert session.run(weights) == [0.5] * 3


def case_errors(me, mode):
    def unused():
        hvd.allreduce(tf.ones([me.rank + 1]))

    with pytest.raises(tf.errors.OpError, match=r"rank 1 passed float32\[2\]"):
        wrap(mode, unused)()
    with pytest.raises(tf.errors.InvalidArgumentError, match="3 rows do not divide"):
        wrap(mode, lambda: hvd.alltoall(tf.ones([3])))()
    with pytest.raises(Exception, match="UnsupportedError: XLA cannot"):
        tf.function(lambda: hvd.allreduce(1.0), jit_compile=True)()
    assert wrap(mode, lambda: hvd.allreduce(float(me.rank)))() == 0.5
