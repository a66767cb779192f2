"""What the tests of the training examples share."""

import gzip
import struct

import numpy as np

SHORT = ["--steps", 8, "--batch-size", 8, "--evaluations", 1]


def losses(directory):
    return np.genfromtxt(directory / "curves.csv", delimiter=",", names=True)["loss"]


def idx(array):
    array = np.asarray(array, np.uint8)
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_stripes(directory):
    """MNIST-format files of two classes: a horizontal or a vertical stripe, in noise."""
    rng = np.random.default_rng(0)
    for part, count in [("train", 64), ("t10k", 32)]:
        labels, images = np.arange(count) % 2, rng.integers(0, 100, (count, 6, 6))
        images[labels == 0, 2, :] = images[labels == 1, :, 2] = 255
        (directory / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (directory / f"{part}-labels-idx1-ubyte").write_bytes(idx(labels))
    return directory
