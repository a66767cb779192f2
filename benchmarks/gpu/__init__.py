"""The one command for a GPU machine: `python -m benchmarks.gpu`. See docs/gpu.md."""
