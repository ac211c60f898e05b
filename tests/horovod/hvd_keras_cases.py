"""Each of two ranks runs each case, on any back end. The reference trains on both ranks' data."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import accl.horovod.keras as hvd

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(8, 3)).astype("float32"), RANDOM.normal(size=(8, 1)).astype("float32")


def compiled(optimizer, seed=0, dtype=None):
    start = keras.initializers.RandomNormal(seed=seed)
    model = keras.Sequential(
        [keras.Input([3]), keras.layers.Dense(1, kernel_initializer=start, dtype=dtype)]
    )
    if dtype:
        model.dtype_policy = dtype
    model.compile(optimizer, "mse")
    return model


def fit(model, rows, batch, **options):
    return model.fit(X[rows], Y[rows], batch, shuffle=False, verbose=0, **options).history


def mine(me):
    return slice(me.rank, None, 2)


def assert_same(ours, theirs, **tolerances):
    for own, other in zip(ours, theirs, strict=True):
        assert_allclose(
            keras.ops.convert_to_numpy(own),
            keras.ops.convert_to_numpy(other),
            **tolerances or {"atol": 1e-5},
        )


def case_fit_save_and_load(me, folder):
    model = compiled(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1, clipnorm=0.5)))
    reference = compiled(keras.optimizers.Adam(0.1, clipnorm=0.5))
    history = fit(model, mine(me), 2, callbacks=[hvd.callbacks.MetricAverageCallback()])
    assert_allclose(history["loss"], fit(reference, slice(None), 4)["loss"], rtol=1e-5)
    assert_same(model.weights, reference.weights)

    model.save(file := folder / f"{me.rank}.keras")
    assert not hasattr(keras.models.load_model(file).optimizer, "register_local_var")
    model = hvd.load_model(file)
    fit(model, mine(me), 2), fit(reference, slice(None), 4)
    assert_same(model.weights, reference.weights)
    assert_same(hvd.DistributedOptimizer(model.optimizer).variables, reference.optimizer.variables)


def case_backward_passes(me, folder):
    options = {"backward_passes_per_step": 2, "op": hvd.Sum, "compression": hvd.Compression.fp16}
    model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.01, 0.9), **options))
    reference = compiled(keras.optimizers.SGD(0.04, 0.9))
    fit(model, mine(me), 1), fit(reference, slice(None), 4)
    assert_same(model.weights, reference.weights, atol=2e-4)

    model.save(file := folder / f"{me.rank}.keras")
    resumed, rewrapped = hvd.load_model(file), keras.models.load_model(file)
    assert resumed.optimizer.name == model.optimizer.name
    rewrapped.compile(hvd.DistributedOptimizer(rewrapped.optimizer, op=hvd.Sum), "mse")
    fit(reference, slice(None), 4)
    for one in (resumed, rewrapped):
        fit(one, mine(me), 1)
        assert_same(one.weights, reference.weights, atol=5e-4)


def case_one_rank_resumes_with_a_predivide_factor(me, folder):
    """As in Horovod's examples, where only rank 0 reads the checkpoint."""

    def new():
        plain = keras.optimizers.SGD(0.1, name="plain")
        return compiled(hvd.DistributedOptimizer(plain, gradient_predivide_factor=2.5))

    new().save(file := folder / f"{me.rank}.keras")
    model = hvd.load_model(file) if me.rank == 0 else new()
    assert model.optimizer.name == "plain"
    reference = compiled(keras.optimizers.SGD(0.1))
    fit(model, mine(me), 2), fit(reference, slice(None), 4)
    assert_same(model.weights, reference.weights)


def case_an_overflow_on_one_rank_skips_the_step_on_all(me, folder):
    model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), dtype="mixed_float16")
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    before = model.get_weights()
    model.train_on_batch(X[:2] * (1e4 if me.rank else 1e-2), Y[:2] * 1e-2)
    assert_same(model.get_weights(), before, atol=0)
    model.train_on_batch(X[mine(me)] * 1e-2, Y[mine(me)] * 1e-2)
    assert (model.get_weights()[0] != before[0]).all()
    assert_same(model.weights, [hvd.broadcast(weight, 0) for weight in model.weights], atol=0)


def case_broadcast_and_local_variables(me, folder):
    model = compiled("sgd", seed=me.rank)
    kernel, bias = model.weights
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(0.1))
    optimizer.register_local_var(bias)
    model.compile(optimizer, "mse")
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(1, local_variables=bias)
    fit(model, mine(me), 2, callbacks=[callback])
    assert_same([kernel], [hvd.broadcast(kernel, 1)], atol=0)
    assert len(set(keras.ops.convert_to_numpy(hvd.allgather(bias)))) == 2


def case_learning_rates(me, folder):
    rates, velocities = [], []

    def note(batch, logs):
        model = before.model  # On JAX, this is what brings its variables up to date.
        rates.append(float(keras.ops.convert_to_numpy(model.optimizer.learning_rate)))
        velocities.append(keras.ops.convert_to_numpy(model.optimizer.momentums[1]).item())

    model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.08, 0.9)))
    model.optimizer.build(model.trainable_variables)
    before = keras.callbacks.LambdaCallback(on_train_batch_begin=note)
    callbacks = [
        before,
        hvd.callbacks.LearningRateWarmupCallback(0.08, warmup_epochs=2),
        hvd.callbacks.LearningRateScheduleCallback(0.08, 0.5, start_epoch=2),
        keras.callbacks.LambdaCallback(on_train_batch_begin=note),
    ]
    history = fit(model, mine(me), 2, epochs=4, callbacks=callbacks)
    assert_allclose(rates[1::2], [0.05, 0.06, 0.07, 0.08, 0.08, 0.08, 0.04, 0.04], rtol=1e-5)
    assert_allclose(history["lr"], [0.06, 0.08, 0.08, 0.04], rtol=1e-5)
    corrected = np.divide(velocities, rates)
    assert corrected[-1] != 0
    assert_allclose(corrected[1::2], corrected[::2], rtol=1e-5)


def case_values(me, folder):
    assert float(hvd.allreduce(float(me.rank))) == 0.5
    assert_same([hvd.reducescatter([1.0, 3.0], op=hvd.Sum)], [np.array([2 + 4 * me.rank])])
    with pytest.raises(RuntimeError, match="Keras 3"):
        hvd.DistributedOptimizer(object())
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        with pytest.MonkeyPatch.context() as patch:
            gpus = [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
            patch.setattr(tf.config, "list_physical_devices", lambda *kind: gpus)
            assert compiled("sgd").jit_compile
            assert not compiled(hvd.DistributedOptimizer(keras.optimizers.SGD())).jit_compile
