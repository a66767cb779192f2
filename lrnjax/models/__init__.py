"""BVLC's three nets with LRN, as NNX modules with Caffe's layer names."""

from lrnjax.models._alexnet import AlexNet
from lrnjax.models._caffenet import CaffeNet
from lrnjax.models._googlenet import GoogLeNet

__all__ = ["AlexNet", "CaffeNet", "GoogLeNet"]
