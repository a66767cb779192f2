"""GoogLeNet, as `models/bvlc_googlenet` in BVLC's Caffe defines it for deployment."""

from collections.abc import Collection
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from lrnjax.models._blocks import Block, Conv, ConvNormPool, Dense, MaxPool, Outputs
from lrnjax.models._net import Net

BIAS = 0.2  # each convolution starts with it


class GoogLeNet(Net):
    """Szegedy et al. (2015), without its two auxiliary classifiers, for images of 224×224.

    For a larger image, the logits are the mean over the positions of the last, 7×7 pool.

    Args:
        num_classes: The number of logits.
        rngs: For the initial weights, and for dropout.
    """

    _classifier_name = "loss3/classifier"
    _image_sides = {
        "conv1/7x7_s2": (1, None),
        "pool1/3x3_s2": (3, None),
        "pool2/3x3_s2": (7, None),
        "pool3/3x3_s2": (15, None),
        "pool4/3x3_s2": (31, None),
    }

    @staticmethod
    def _table(num_classes: int, rngs: nnx.Rngs) -> dict[str, Block]:
        conv = partial(Conv, bias=BIAS, rngs=rngs)
        fused = partial(ConvNormPool, bias=BIAS, rngs=rngs)
        inception = partial(Inception, rngs=rngs)
        classifier = partial(Classifier, relu=False, rngs=rngs)
        conv1 = ("conv1/7x7_s2", "pool1/3x3_s2", "pool1/norm1")
        conv2 = ("conv2/3x3", "conv2/norm2", "pool2/3x3_s2")
        return {
            "conv1": fused(conv1, 3, 64, 7, stride=2, pool_first=True),
            "conv2_reduce": conv("conv2/3x3_reduce", 64, 64, 1),
            "conv2": fused(conv2, 64, 192, 3),
            # The inputs, then the outputs of 1x1, 3x3_reduce, 3x3, 5x5_reduce, 5x5 and pool_proj.
            "inception_3a": inception("inception_3a", 192, 64, 96, 128, 16, 32, 32),
            "inception_3b": inception("inception_3b", 256, 128, 128, 192, 32, 96, 64),
            "pool3": MaxPool("pool3/3x3_s2"),
            "inception_4a": inception("inception_4a", 480, 192, 96, 208, 16, 48, 64),
            "inception_4b": inception("inception_4b", 512, 160, 112, 224, 24, 64, 64),
            "inception_4c": inception("inception_4c", 512, 128, 128, 256, 24, 64, 64),
            "inception_4d": inception("inception_4d", 512, 112, 144, 288, 32, 64, 64),
            "inception_4e": inception("inception_4e", 528, 256, 160, 320, 32, 128, 128),
            "pool4": MaxPool("pool4/3x3_s2"),
            "inception_5a": inception("inception_5a", 832, 256, 160, 320, 32, 128, 128),
            "inception_5b": inception("inception_5b", 832, 384, 192, 384, 48, 128, 128),
            "pool5": AveragePool("pool5/7x7_s1"),
            "classifier": classifier("loss3/classifier", 1024, num_classes, dropout=0.4),
        }


class Inception(Block):
    """Four branches, whose channels are joined."""

    def __init__(self, name: str, inputs: int, *widths: int, rngs: nnx.Rngs):
        conv1, reduce3, conv3, reduce5, conv5, project = widths
        layers = ("1x1", "3x3_reduce", "3x3", "5x5_reduce", "5x5", "pool", "pool_proj", "output")
        self.names = tuple(f"{name}/{layer}" for layer in layers)
        conv = partial(Conv, bias=BIAS, rngs=rngs)
        self.conv1 = conv(f"{name}/1x1", inputs, conv1, 1)
        self.reduce3 = conv(f"{name}/3x3_reduce", inputs, reduce3, 1)
        self.conv3 = conv(f"{name}/3x3", reduce3, conv3, 3)
        self.reduce5 = conv(f"{name}/5x5_reduce", inputs, reduce5, 1)
        self.conv5 = conv(f"{name}/5x5", reduce5, conv5, 5)
        self.project = conv(f"{name}/pool_proj", inputs, project, 1)

    def __call__(self, x: jax.Array, wanted: Collection[str]) -> Outputs:
        branches = [
            [self.conv1.activate],
            [self.reduce3.activate, self.conv3.activate],
            [self.reduce5.activate, self.conv5.activate],
            [lambda x: nnx.max_pool(x, (3, 3), padding="SAME"), self.project.activate],
        ]
        names, ends = iter(self.names), []
        for branch in branches:
            y = x
            for layer in branch:
                y = layer(y)
                yield next(names), y
            ends.append(y)
        yield next(names), jnp.concatenate(ends, axis=-1)


class AveragePool(Block):
    """7×7 with a stride of 1. The window shrinks to fit a smaller map, which Caffe refuses."""

    def __init__(self, name: str):
        self.names = (name,)

    def __call__(self, x: jax.Array, wanted: Collection[str]) -> Outputs:
        height, width = (min(side, 7) for side in x.shape[1:3])
        sums = lax.reduce_window(x, 0.0, lax.add, (1, height, width, 1))
        yield self.names[0], sums / (height * width)


class Classifier(Dense):
    """A dense layer on the mean of a map, which is 1×1 for an image of 224×224."""

    def __call__(self, x: jax.Array, wanted: Collection[str]) -> Outputs:
        return super().__call__(x.mean((1, 2)), wanted)
