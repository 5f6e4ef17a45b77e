"""Peak memory against the number of masks."""

import functools
import multiprocessing
import resource
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

import gpuxai
from benchmarks import subjects
from benchmarks.harness import Setting, Table, seconds

T = TypeVar("T")


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    if sys.platform == "linux":  # there getrusage would include the peak of the parent process
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _peaks(device: torch.device, side: int, estimator: str, budgets: tuple[int, ...]) -> list[tuple[float, float]]:
    torch.manual_seed(0)
    explainer = gpuxai.ImageExplainer(subjects.small_cnn().to(device), fill="mean", output="softmax")
    image, peaks = subjects.preprocess(subjects.photo("chelsea.png"), side), []
    for budget in budgets:
        work = functools.partial(explainer.explain, image, gpuxai.Shap(estimator=estimator), budget=budget)
        peaks.append((seconds(work, device), peak_megabytes(device)))
    return peaks


def memory(setting: Setting) -> Iterator[Table]:
    side, budgets = (32, (120, 200)) if setting.small else (224, (1000, 10_000, 100_000))
    rows = []
    for estimator in ("regression",) if setting.small else ("regression", "surrogate"):
        peaks = in_new_process(_peaks, setting.device, side, estimator, budgets)
        columns = {
            f"{n:,} masks": f"{peak:,.0f} ({time:.1f} s)" for n, (time, peak) in zip(budgets, peaks, strict=True)
        }
        rows.append({"estimator": estimator} | columns | {"second over first": peaks[1][1] / peaks[0][1]})
    kind = "allocated on the GPU" if setting.device.type == "cuda" else "of the process"
    yield Table(f"Peak megabytes {kind}, with a small CNN at {side} pixels", rows)
