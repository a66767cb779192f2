"""CaffeNet, as `models/bvlc_reference_caffenet` in BVLC's Caffe defines it."""

from functools import partial

from flax import nnx

from lrnjax.models._alexnet import AlexNet
from lrnjax.models._blocks import Block, Conv, ConvNormPool, Dense, MaxPool
from lrnjax.models._net import Net


class CaffeNet(Net):
    """AlexNet with each max-pool before its LRN, for images of 227×227.

    Args:
        num_classes: The number of logits.
        rngs: For the initial weights, and for dropout.
    """

    _classifier_name = "fc8"
    _image_sides = AlexNet._image_sides

    @staticmethod
    def _table(num_classes: int, rngs: nnx.Rngs) -> dict[str, Block]:
        conv = partial(Conv, std=0.01, rngs=rngs)
        fused = partial(ConvNormPool, pool_first=True, std=0.01, rngs=rngs)
        dense = partial(Dense, rngs=rngs)
        # Each row has its names, its inputs and outputs, and a convolution's size.
        # `std` and `bias` are of the initial weights, and are AlexNet's.
        return {
            "conv1": fused(("conv1", "pool1", "norm1"), 3, 96, 11, stride=4, padding=0),
            "conv2": fused(("conv2", "pool2", "norm2"), 96, 256, 5, groups=2, bias=0.1),
            "conv3": conv("conv3", 256, 384, 3),
            "conv4": conv("conv4", 384, 384, 3, groups=2, bias=0.1),
            "conv5": conv("conv5", 384, 256, 3, groups=2, bias=0.1),
            "pool5": MaxPool("pool5"),
            "fc6": dense("fc6", 256 * 6 * 6, 4096, std=0.005, bias=0.1),
            "fc7": dense("fc7", 4096, 4096, dropout=0.5, std=0.005, bias=0.1),
            "fc8": dense("fc8", 4096, num_classes, dropout=0.5, std=0.01, relu=False),
        }
