"""Labelled images for the training examples: scikit-learn's digits, or MNIST-format files."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np


class DataError(Exception):
    """A data file is missing or damaged. The message is one line, for the user."""


class Split(NamedTuple):
    images: np.ndarray  # float32 in [0, 1], (count, height, width, 1)
    labels: np.ndarray  # int32, (count,)


class Dataset(NamedTuple):
    name: str
    train: Split
    held_out: Split

    @property
    def classes(self) -> int:
        return int(max(self.train.labels.max(), self.held_out.labels.max())) + 1


def load_digits() -> Dataset:
    """1,797 handwritten digits of 8×8 pixels, of which every fifth is held out."""
    from sklearn import datasets  # slow to import, and not needed with --data

    digits = datasets.load_digits()
    held = np.arange(len(digits.target)) % 5 == 0
    train, held_out = (_split(digits.images[i], digits.target[i], 16) for i in (~held, held))
    return Dataset("scikit-learn's digits", train, held_out)


def load_mnist_format(directory: Path) -> Dataset:
    """The four files `{train,t10k}-{images-idx3,labels-idx1}-ubyte`, each gzipped or not."""
    splits = []
    for part in ("train", "t10k"):
        images = _read_idx(directory / f"{part}-images-idx3-ubyte", rank=3)
        labels = _read_idx(directory / f"{part}-labels-idx1-ubyte", rank=1)
        if len(images) != len(labels):
            raise DataError(f"{directory} has {len(images)} {part} images but {len(labels)} labels")
        splits.append(_split(images, labels, 255))
    train_size, test_size = (split.images.shape[1:3] for split in splits)
    if train_size != test_size:
        raise DataError(f"{directory} has train images of {train_size} but t10k of {test_size}")
    return Dataset(str(directory), *splits)


def batches(split: Split, size: int, seed: int) -> Iterator[Split]:
    """Endless batches of one size, shuffled afresh for each pass over the images."""
    rng = np.random.default_rng(seed)
    order = np.empty(0, int)
    while True:
        while len(order) < size:
            order = np.concatenate([order, rng.permutation(len(split.labels))])
        chosen, order = order[:size], order[size:]
        yield Split(split.images[chosen], split.labels[chosen])


def _split(images: np.ndarray, labels: np.ndarray, white: int) -> Split:
    return Split(images[..., None].astype(np.float32) / white, labels.astype(np.int32))


def _read_idx(path: Path, rank: int) -> np.ndarray:
    """An IDX file is 0, 0, 8 (for bytes), the rank, each length as a big-endian uint32, data."""
    try:
        if not path.exists():
            path = path.with_suffix(".gz")
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except FileNotFoundError:
        raise DataError(f"{path.with_suffix('')} is missing, with or without .gz") from None
    except EOFError:
        raise DataError(f"{path} is truncated: its gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is corrupt: {error}") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None

    start = 4 + 4 * rank
    if len(content) < start:
        raise DataError(f"{path} is truncated: {len(content)} bytes, less than its header")
    if content[:4] != bytes([0, 0, 8, rank]):
        raise DataError(f"{path} is corrupt: not an IDX file of bytes with rank {rank}")
    shape = struct.unpack(f">{rank}I", content[4:start])
    expected, found = math.prod(shape), len(content) - start
    if found != expected:
        problem = "truncated" if found < expected else "corrupt"
        raise DataError(f"{path} is {problem}: expected {expected} bytes of data, found {found}")
    if expected == 0:
        raise DataError(f"{path} is empty: its shape is {shape}")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
