"""Runs a PTX kernel in NumPy, and raises `Fault` where a GPU would trap, hang or race.

`syntax` parses the text. `arithmetic`, `movement` and `collectives` turn each instruction into a
function, and `kernel` raises on one that none of them knows. `thread_block` runs those functions on
`registers`, `shared_memory` and `device_memory`.

It knows only what lrnjax's kernels use: thread blocks of 128 threads in a grid of one axis. It
does not model ptxas, the error of approximate instructions, the driver's launch, or time.
"""
