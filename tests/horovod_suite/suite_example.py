"""Runs one of Horovod's examples as a rank, on random data in place of the real data sets.

usage: suite_example.py SCRIPT [ARGUMENT ...]
"""

import runpy
import sys
from pathlib import Path

import numpy as np


def random_mnist(*args, **kwargs):
    random = np.random.default_rng(0)
    images = random.integers(256, size=(256, 28, 28), dtype=np.uint8)
    labels = random.integers(10, size=256, dtype=np.uint8)
    return (images, labels), (images, labels)


sys.argv = sys.argv[1:]
source = Path(sys.argv[0]).read_text()
if "torchvision" in source:
    from torchvision import datasets

    datasets.MNIST = lambda *args, transform, **kwargs: datasets.FakeData(
        256, (1, 28, 28), 10, transform
    )
    datasets.ImageFolder = lambda *args, transform: datasets.FakeData(
        8, (3, 256, 256), 1000, transform
    )
elif "mnist" in source:
    import keras
    import tensorflow as tf

    keras.datasets.mnist.load_data = tf.keras.datasets.mnist.load_data = random_mnist
runpy.run_path(sys.argv[0], run_name="__main__")
