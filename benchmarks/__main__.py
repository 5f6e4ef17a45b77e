"""Run gpuxai beside lime, shap and captum, and print the tables of docs/benchmarks.md."""

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import OUT, Setting, machine
from gpuxai.engine.devices import best_device

PARTS = {
    "models": "speed",
    "overhead": "speed",
    "memory": "memory",
    "accuracy": "accuracy.report",
    "shapiq": "accuracy.report",
    "fit_share": "speed",
    "hostile": "accuracy.hostile",
    "coverage": "accuracy.coverage",
    "race": "accuracy.report",
    "dataset": "dataset",
    "throughput": "dataset",
    "scale": "dataset",
    "kills": "dataset",
    "partition": "methods",
    "occlusion": "methods",
    "forward_share": "methods",
    "drop": "methods",
    "choosing": "methods",
    "front_shap": "front_others",
    "front_captum": "front_others",
    "frozen": "dataset",
    "front_lime": "front_lime",
    "quickshift": "front_lime",
    "anchors": "methods",
    "image_paths": "paths",
    "text_paths": "paths",
    "table_paths": "paths",
    "startup": "paths",
    "stress": "stress",
    "scaffolding": "scaffolding",
    "audit_time": "scaffolding",
    "text_calls": "texts",
    "text_race": "texts",
    "table_race": "tables",
    "table_memory": "tables",
}
DEFAULT_PARTS = ["models", "overhead", "memory"]


def run(parts: Sequence[str], setting: Setting, out: Path, heading: str = "") -> bool:
    """Whether every part ran. Tables are written as they come, and a part that fails does not stop the next."""
    out.parent.mkdir(parents=True, exist_ok=True)
    sound = True
    with out.open("w", encoding="utf-8") as file:

        def write(text: object) -> None:
            print(text, flush=True)
            print(text, file=file, flush=True)

        write(f"{heading}{machine(setting.device)}")
        for part in parts:
            try:
                for table in getattr(importlib.import_module(f"benchmarks.{PARTS[part]}"), part)(setting):
                    write(table)
            except Exception:
                write(f"### {part} FAILED\n\n{traceback.format_exc()}")
                sound = False
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: {', '.join(DEFAULT_PARTS)})")
    parser.add_argument("--device", help="default: CUDA where there is one")
    parser.add_argument(
        "--images", type=Path, help="a folder of photos for `dataset` and `partition` (default: scikit-image's)"
    )
    parser.add_argument("--data", type=Path, help="the German credit CSV of Slack et al., for `scaffolding`")
    parser.add_argument("--shapiq-python", help="a Python with shapiq[shapleig,sparse] 1.8, lightgbm and xgboost")
    parser.add_argument("--out", type=Path, default=OUT / "results.md", help="where the tables are written")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}: choose from {', '.join(PARTS)}")
    setting = Setting(
        best_device(arguments.device),
        images=arguments.images,
        data=arguments.data,
        shapiq_python=arguments.shapiq_python,
    )
    sys.exit(not run(arguments.parts or DEFAULT_PARTS, setting, arguments.out))


if __name__ == "__main__":
    main()
