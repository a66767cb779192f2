"""What the GPU kernels share. They are written for one thread, whose values are JAX scalars."""
