"""Run the CUDA tests and then the speed benchmarks, offline, from a bare checkout."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.__main__ import DEFAULT_PARTS, run
from benchmarks.harness import OUT, Setting
from gpuxai.engine.devices import check_device

PARTS = [*DEFAULT_PARTS, "dataset", "throughput", "partition", "occlusion", "forward_share", "drop", "table_race"]
ROOT = Path(__file__).parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse every step at a small size, without a GPU")
    parser.add_argument("--images", type=Path, help="a folder of photos for the dataset part")
    parser.add_argument("--out", type=Path, default=OUT / "gpu.md", help="where the results are written")
    arguments = parser.parse_args()
    if not (arguments.cpu or torch.cuda.is_available()):
        sys.exit("error: PyTorch sees no GPU. Pass --cpu to rehearse without one.")
    device = check_device("cpu" if arguments.cpu else "cuda")

    # Without conftest.py, which needs packages that the GPU's machine may lack.
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "tests/test_cuda.py"]
    try:
        environment = os.environ | {"GPUXAI_TEST_DEVICE": device.type}
        passed = not subprocess.run(
            command, cwd=ROOT, env=environment, timeout=600 if arguments.cpu else 180
        ).returncode
    except subprocess.TimeoutExpired:
        passed = False
    # A failed test does not stop the benchmarks: time on a GPU is too scarce to learn one thing per run.
    heading = f"Tests on {device.type}: {'passed' if passed else 'FAILED'}\n\n"
    sound = run(PARTS, Setting(device, small=arguments.cpu, images=arguments.images), arguments.out, heading)
    sys.exit(not (passed and sound))


if __name__ == "__main__":
    main()
