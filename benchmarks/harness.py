"""Timing side by side, and reporting."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from gpuxai.engine.devices import fast_dtypes

OUT = Path(__file__).parent / "out"


@dataclass(frozen=True)
class Setting:
    device: torch.device
    small: bool = False  # a rehearsal: every step runs, at sizes too small to measure anything
    images: Path | None = None
    shapiq_python: str | None = None
    data: Path | None = None  # the German credit CSV, for `scaffolding`


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Mapping[str, Any]]

    def __str__(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        lines = [columns, ["---"] * len(columns), *([_cell(row.get(c, "")) for c in columns] for row in self.rows)]
        return f"### {self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda device: None
    wait(device)
    start = time.perf_counter()
    work()
    wait(device)
    return time.perf_counter() - start


def race(contenders: Mapping[str, Callable[[], object]], rounds: int, device: torch.device) -> dict[str, float]:
    """Each contender's median time. They take turns, forwards and then backwards, so that drift hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            times[name].append(seconds(contenders[name], device))
    return {name: statistics.median(values) for name, values in times.items()}


def geometric_mean(values: Iterable[float]) -> float:
    return statistics.geometric_mean(values)


def machine(device: torch.device) -> Table:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    facts = {
        "date": time.strftime("%Y-%m-%d"),
        "CPU": f"{cpu}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}",
        "GPU": torch.cuda.get_device_name(device) if device.type == "cuda" else "none used",
        "16-bit hardware": ", ".join(map(str, fast_dtypes(device))) or "none",
        "Python": platform.python_version(),
    }
    installed = {dist.name.lower(): dist.version for dist in metadata.distributions()}
    facts |= {name: installed.get(name, "absent") for name in ("torch", "triton", "timm", "lime", "shap", "captum")}
    return Table("Machine", [{"what": what, "value": value} for what, value in facts.items()])
