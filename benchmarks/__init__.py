"""`python -m benchmarks` prints the tables of `on_cpu` or `on_gpu`, whichever suits the device.

A table takes `cases`, and has `measure` check and time the `contenders` and `peers` on them.
"""
