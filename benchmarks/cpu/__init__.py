"""What is particular to `python -m benchmarks`: its sections, peers, timer and summary."""
