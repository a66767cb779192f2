"""`python -m benchmarks`: the benchmark on a CPU."""

import sys

from benchmarks.cpu.command import main

sys.exit(main())
