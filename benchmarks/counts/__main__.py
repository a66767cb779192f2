"""Prints the tables of counts in docs/gpu.md. It needs `jax[cuda13]` and `nvidia-cuda-nvdisasm`."""

import argparse
import os

from benchmarks.counts.tables import print_tables

argparse.ArgumentParser("python -m benchmarks.counts", description=__doc__).parse_args()
os.environ["JAX_PLATFORMS"] = "cpu"  # for the processes that compile
print_tables()
