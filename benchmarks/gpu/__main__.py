"""Checks lrnjax's kernels on this GPU, and times them beside every contender.

It writes results.json, summary.md and report.md (every case) as it goes, and log.txt.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from pathlib import Path

from benchmarks import rows
from benchmarks.gpu.outcome import lrnjax_failed, write_report
from benchmarks.gpu.plan import ROOT, STAGES, Run

_STAGES_HELP = """\
stages:
  values         every kernel against a float64 reference, on slices of larger arrays
  sanitizer      every kernel under compute-sanitizer's memcheck and racecheck
  copy           x * 2 on each case's own array, which no kernel can beat
  pallas, xla, conv
                 lrnjax at batch 256: the real nets' layers, then L2 and the other operators
  separate       the fused LRN-pool as bias, ReLU, lrnjax's LRN and JAX's max-pool
  jax, torch, torch.compile, cudnn
                 hand-written JAX, PyTorch, and cuDNN's LRN and pooling
  tests          the tests that need the device
  training       an AlexNet training step
  sweep          each kernel with other tiles; the first of its `candidates` is the default
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        epilog=_STAGES_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    size, add = parser.add_mutually_exclusive_group().add_argument, parser.add_argument
    size("--quick", action="store_true", help="try the logic on tiny arrays, on CPU")
    size("--smoke", action="store_true", help="one fused LRN-pool, with every contender")
    add("--only", nargs="+", choices=STAGES, default=STAGES, metavar="STAGE", help="see below")
    add("--seconds", type=float, help="stop after this long (default: 400, or 45 with --smoke)")
    add("--clock", choices=["device", "host"], help="default: the device's, if the two agree")
    add("--report", nargs="+", type=Path, metavar="FILE", help="run nothing: report on these rows")
    add("--out", type=Path, default=ROOT / "out" / "gpu")
    args = parser.parse_args()
    if args.seconds is not None and not args.seconds > 0:
        parser.error(f"--seconds must be above 0, got {args.seconds}")
    for path in args.report or ():
        if not path.is_file():
            parser.error(f"--report takes the results.json of a run, and there is no {path}")
    return args


def main() -> int:
    args = parse_arguments()
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    if args.report:
        found = rows.load(args.report)
    elif not args.quick and not shutil.which("nvidia-smi"):
        sys.exit("There is no nvidia-smi here, so no NVIDIA GPU. --quick tries the command on CPU.")
    else:
        run = Run(args)
        (out / "log.txt").write_text("")
        os.chdir(ROOT)
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # many processes share the GPU
        os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        # Every framework launches its kernels one by one, with no CUDA graph.
        os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_gpu_enable_command_buffer="
        os.environ["JAX_PLATFORMS"] = "cpu" if args.quick else "cuda,cpu"
        if args.quick:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        run.everything()
        found = run.rows
    print(f"{write_report(found, out)}\nEvery figure and log is in {out}")
    if args.smoke:
        for row in rows.select(found):
            times = f"{row.seconds * 1e3:.3f} ms, {row.host_seconds * 1e3:.3f} by the host's clock"
            print(f"{row.contender}, {row.passes}: {times}")
    return int(lrnjax_failed(found))


if __name__ == "__main__":
    sys.exit(main())
