"""`python -m benchmarks`: the benchmark on a CPU."""

import sys

from benchmarks.cpu.command import main

if __name__ == "__main__":
    sys.exit(main())
