"""gpuxai beside lime, shap and captum. Run `python -m benchmarks --help`."""

import sys
from pathlib import Path

# So that a bare checkout runs without being installed.
sys.path.insert(0, str(Path(__file__).parent.parent / "kernels"))
