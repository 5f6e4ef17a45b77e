"""Each size at its usual value and at ten times that, in a process of its own under a cap on memory and time."""

import resource
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

import gpuxai
from benchmarks import subjects, tables
from benchmarks.harness import Setting, Table, seconds
from benchmarks.memory import in_new_process, peak_megabytes
from benchmarks.paths import tiny_cnn

_MOST_BYTES, _MOST_SECONDS = 3 << 30, 120


def _image(side: int = 224, n_segments: int = 50, budget: int = 1000, items: int = 1) -> None:
    explainer = gpuxai.ImageExplainer(tiny_cnn(side), n_segments=n_segments, fill="mean", output="softmax")
    image = subjects.preprocess(subjects.photo("chelsea.png"), side)
    for _ in explainer.explain_many([image] * items, budget=budget, workers=0):
        pass


def _table(columns: int = 30, background: int = 100, items: int = 1, method: str = "shap") -> None:
    table = torch.randn(background + items, columns)
    for _ in gpuxai.TabularExplainer(tables.mlp(columns), table[items:]).explain_many(table[:items], method):
        pass


def _text(words: int) -> None:
    gpuxai.TextExplainer(lambda texts: [text.count("7") ** 0.5 for text in texts]).explain(
        " ".join(map(str, range(words)))
    )


CASES: dict[str, tuple[int, Callable[[int], None]]] = {
    "image: masks": (1000, lambda n: _image(budget=n)),
    "image: regions, at 20 masks each": (50, lambda n: _image(n_segments=n, budget=20 * n)),
    "image: side, at 200 masks": (224, lambda n: _image(side=n, budget=200)),
    "image: items of 32², at 200 masks": (10, lambda n: _image(side=32, budget=200, items=n)),
    "text: words": (200, _text),
    "table: columns": (100, lambda n: _table(columns=n)),
    "table: columns, LIME": (100, lambda n: _table(columns=n, method="lime")),
    "table: columns, anchors": (30, lambda n: _table(columns=n, method="anchors")),
    "table: background rows": (10_000, lambda n: _table(background=n)),
    "table: items": (200, lambda n: _table(items=n)),
}


def _measure(case: str, size: int) -> dict[str, Any]:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    signal.alarm(_MOST_SECONDS)
    cpu = torch.device("cpu")
    _image(side=32, budget=200), _table(), _text(5)  # type: ignore[func-returns-value]
    before = peak_megabytes(cpu)
    return {"s": seconds(lambda: CASES[case][1](size), cpu), "MB more": peak_megabytes(cpu) - before}


def stress(setting: Setting) -> Iterator[Table]:
    rows = []
    for case, (usual, _) in list(CASES.items())[: 1 if setting.small else None]:
        small, large = (in_new_process(_measure, case, size) for size in (usual, 10 * usual))
        rows.append(
            {"": case, "usual": f"{usual:,}"} | small | {f"ten times: {key}": value for key, value in large.items()}
        )
    yield Table(f"Under a cap of {_MOST_BYTES >> 30} GiB and {_MOST_SECONDS} s", rows)
