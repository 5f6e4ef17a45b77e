"""Run gpuxai beside lime, shap and captum, and print the tables of docs/benchmarks.md."""

import argparse
import importlib
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import OUT, Setting, machine
from gpuxai.engine.model import best_device

PARTS = {
    "models": "speed",
    "overhead": "speed",
    "memory": "memory",
    "accuracy": "accuracy.report",
    "hostile": "accuracy.hostile",
    "race": "accuracy.report",
    "dataset": "dataset",
    "throughput": "dataset",
    "scale": "dataset",
    "kills": "dataset",
}
DEFAULT_PARTS = ["models", "overhead", "memory"]


def run(parts: Sequence[str], setting: Setting, out: Path) -> None:
    """Each table is written as soon as it is ready, so that a run cut short keeps what it has."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w", encoding="utf-8") as file:
        for part in [None, *parts]:
            module = part and importlib.import_module(f"benchmarks.{PARTS[part]}")
            for table in getattr(module, part)(setting) if part else [machine(setting.device)]:
                print(table, flush=True)
                print(table, file=file, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: {', '.join(DEFAULT_PARTS)})")
    parser.add_argument("--device", help="default: CUDA where there is one")
    parser.add_argument("--images", type=Path, help="a folder of photos for the dataset part (default: scikit-image's)")
    parser.add_argument("--shapiq-python", help="a Python with shapiq 1.8, lightgbm and xgboost, to compare with those")
    parser.add_argument("--out", type=Path, default=OUT / "results.md", help="where the tables are written")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}: choose from {', '.join(PARTS)}")
    setting = Setting(best_device(arguments.device), images=arguments.images, shapiq_python=arguments.shapiq_python)
    run(arguments.parts or DEFAULT_PARTS, setting, arguments.out)


if __name__ == "__main__":
    main()
