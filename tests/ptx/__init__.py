"""Compiles the Pallas kernels for absent GPUs, and runs their PTX in an emulator.

It needs `jax[cuda13]` and `nvidia-cuda-nvdisasm`, which `.ci/run ptx` installs.
"""
