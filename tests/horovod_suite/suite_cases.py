"""What is run, and why some of it cannot pass. docs/internals/testing.md has the counts."""

from typing import NamedTuple

# Of test/parallel. The rest are for MXNet, Keras 1, XLA, the data service and Horovod's build.
# test_process_sets_static.py ends its process: it expects hvd.init to have called MPI_Init.
TESTS = [
    "test_torch.py",
    "test_adasum_pytorch.py",
    "test_tensorflow.py",
    "test_tensorflow_process_sets.py",
    "test_tensorflow_process_sets_dynamic.py",
    "test_adasum_tensorflow.py",
    "test_process_sets_multi_comm.py",
    "test_tensorflow2_keras.py",
    "test_tensorflow2_keras_process_sets.py",
    "test_timeline.py",
]

# A failure is explained if its message matches. Any other fails the suite.
CANNOT_PASS = {
    "no elastic mode": "it uses elastic mode",
    "No such file .*temp_test_file": "it reads the timeline",
    "broadcast .* not a NoneType": "it expects broadcast_optimizer_state to take a step",
    r"(?s)UnknownError.*HorovodInternalError: \w+ .*, but rank": (
        "it expects a mismatch in a graph to be a FailedPreconditionError"
    ),
    r"no attribute '(ref|_compute_gradients|mean_squared_error)'|argument: 'learning_rate'"
    r"|optimizers.legacy|not recognized: \{'lr'|\{'fused': False": "it is written for Keras 2",
}


class Example(NamedTuple):
    path: str
    arguments: str = ""
    # Replacements in a copy, for calls that Keras 3 has dropped, and for counts with no option.
    ported: tuple[tuple[str, str], ...] = ()
    shortened: tuple[tuple[str, str], ...] = ()


_BRIEF = "--batch-size 2 --num-batches-per-iter 2 --num-iters 2"
_VARIABLES = (("opt.variables()", "opt.variables"),)
_COMPILE = (("experimental_run_tf_function=False", ""),)

EXAMPLES = [
    Example("pytorch/pytorch_mnist.py", "--epochs 2"),
    Example("pytorch/pytorch_mnist.py", "--epochs 2 --use-adasum --fp16-allreduce"),
    Example("pytorch/pytorch_synthetic_benchmark.py", f"{_BRIEF} --num-warmup-batches 1"),
    Example(
        "pytorch/pytorch_imagenet_resnet50.py",
        "--epochs 1 --batch-size 2 --batches-per-allreduce 2",
    ),
    Example("adasum/adasum_small_model.py", "--op Adasum"),
    Example("tensorflow2/tensorflow2_mnist.py", "", _VARIABLES, (("10000 //", "20 //"),)),
    Example(
        "tensorflow2/tensorflow2_synthetic_benchmark.py",
        f"{_BRIEF} --num-warmup-batches 1 --model MobileNet",
        _VARIABLES,
    ),
    Example(
        "tensorflow2/tensorflow2_keras_mnist.py",
        "",
        _COMPILE,
        (("500 //", "4 //"), ("epochs=24", "epochs=4")),
    ),
    Example(
        "tensorflow2/tensorflow2_keras_synthetic_benchmark.py",
        f"{_BRIEF} --model MobileNet",
        _COMPILE,
    ),
]
