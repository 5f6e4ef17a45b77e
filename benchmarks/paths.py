"""Small and large inputs, one size at a time, with models so cheap that our own cost shows."""

import functools
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import shap
import torch
from lime.lime_tabular import LimeTabularExplainer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import gpuxai
from benchmarks import subjects, texts
from benchmarks.harness import Setting, Table, race, seconds
from benchmarks.peers import PEERS, Task
from benchmarks.speed import BARE, bare_forward
from gpuxai.core.masker import default_batch_size
from gpuxai.maskers.image.segments import segment

Work = Mapping[str, Callable[[], object]]


def _row(case: str, ours: Work, peers: Work, device: torch.device) -> dict[str, Any]:
    """The speed-up is that of the first of ours. Slow contenders run once."""
    contenders = {**ours, **peers}
    times = {name: seconds(work, device) for name, work in contenders.items()}
    first = times[next(iter(ours))]
    times |= race({name: work for name, work in contenders.items() if times[name] < 1}, 3, device)
    fastest = min(peers, key=times.__getitem__)
    row = {"case": case, "first call": first} | {name: times[name] for name in ours}
    return row | {
        "fastest peer": fastest,
        "its time": times[fastest],
        "speed-up": times[fastest] / times[next(iter(ours))],
    }


def tiny_cnn(side: int = 224) -> nn.Module:
    torch.manual_seed(0)
    step = max(2, side // 16)
    layers = nn.Conv2d(3, 8, step, step), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 20)).eval()


def _image_row(case: str, device: torch.device, side: int, n_features: int, n_targets: int, budget: int) -> Any:
    net, image = tiny_cnn(side).to(device), subjects.preprocess(subjects.photo("chelsea.png"), side).to(device)
    segments = segment(image.cpu().sigmoid(), "grid", n_features).segments
    explainer, size = gpuxai.ImageExplainer(net, fill="mean", output="softmax"), default_batch_size(image.shape, device)
    explain = functools.partial(
        explainer.explain, image, target=list(range(n_targets)), budget=budget, segments=segments
    )
    ours: Work = {
        "gpuxai": explain,
        BARE: functools.partial(bare_forward, net, image.expand(min(size, budget), -1, -1, -1).contiguous(), budget),
    }
    # Each peer explains one target here. shap and lime would add a solve for each other one, and captum a whole run.
    task = Task(lambda x: net(x).softmax(1), image, image.mean((1, 2), keepdim=True), segments, 0, budget, size)
    # lime and captum take minutes on the largest sizes, and are the slower on all others.
    peers = PEERS if side * n_features < 20_000 else {"shap KernelExplainer": PEERS["shap KernelExplainer"]}
    return _row(case, ours, {name: functools.partial(peer, task) for name, peer in peers.items()}, device)


def image_paths(setting: Setting) -> Iterator[Table]:
    cases = {
        "224², 49 features": (224, 49, 1, 1000),
        "28²": (28, 49, 1, 1000),
        "2048², 100 masks": (2048, 49, 1, 100),
        "9 features, enumerated": (224, 9, 1, 512),
        "1,024 features, 4,000 masks": (224, 1000, 1, 4000),
        "20 targets": (224, 49, 20, 1000),
    }
    cases = {"rehearsal": (28, 9, 2, 64)} if setting.small else cases
    rows = [_image_row(case, setting.device, *sizes) for case, sizes in cases.items()]
    yield Table("Seconds for SHAP with a tiny CNN, at equal masks", rows)


def text_paths(setting: Setting) -> Iterator[Table]:
    rng, words = np.random.default_rng(0), texts.LONG.split()
    corpus = [" ".join(rng.choice(words, 40)) for _ in range(300)]
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression(C=30))
    model.fit(corpus, [("good" in text) != ("dull" in text) for text in corpus])
    explainer, rows = gpuxai.TextExplainer(model), []
    for n_words in (5, 50) if setting.small else (5, 50, 500):
        text, budget = " ".join(rng.choice(words, n_words)), min(2**n_words, 2048)
        half = [text[: len(text) // 2]] * budget
        for method, peer in texts.PEERS.items():
            ours: Work = {
                "gpuxai": functools.partial(explainer.explain, text, method, budget=budget),
                BARE: functools.partial(model.predict_proba, half),
            }
            # lime never enumerates, and is still inexact at its default of 5,000.
            theirs = functools.partial(
                peer, model.predict_proba, text, 5000 if (n_words, method) == (5, "lime") else budget
            )
            rows.append(_row(f"{n_words} words, {method}", ours, {method: theirs}, setting.device))
    yield Table("Seconds with a scikit-learn text pipeline, at equal masks", rows)


def _table_rows(n_columns: int, n_items: int, device: torch.device) -> Iterator[dict[str, Any]]:
    table = np.random.default_rng(0).normal(size=(2000, n_columns))
    model = make_pipeline(StandardScaler(), MLPClassifier((32,), max_iter=30, random_state=0))
    with warnings.catch_warnings(action="ignore"):
        model.fit(table, table[:, 0] * table[:, 1] + table[:, :8].sum(1) > 0)
    rows, background = table[-n_items:], table[: 100 if n_columns < 100 else 10]
    few, kernel = rows[:10], shap.KernelExplainer(lambda x: model.predict_proba(x)[:, 1], background)
    tabular = LimeTabularExplainer(table, feature_selection="none", random_state=0)
    peers: Work = {
        "shap": lambda: kernel.shap_values(few, l1_reg=False, silent=True),
        "lime": lambda: [
            [v for _, v in sorted(tabular.explain_instance(row, model.predict_proba).local_exp[1])] for row in few
        ],
    }
    for method, peer in peers.items():
        explainer = gpuxai.TabularExplainer(model, background if method == "shap" else table)
        budget = 5000 if method == "lime" else None

        def values(some: Any, explainer: Any = explainer, method: str = method, **options: Any) -> Any:
            return np.stack([one.values[0] for one in explainer.explain_many(some, method, targets=1, **options)])

        ours = {"gpuxai": functools.partial(values, rows, budget=budget)}
        row = _row(f"{n_columns:,} columns, {n_items:,} rows, {method}", ours, {method: peer}, device)
        row["its time"], row["speed-up"] = (row[key] * len(rows) / len(few) for key in ("its time", "speed-up"))
        truth = (
            values(few, budget=60_000, seed=99)
            if method == "lime" or n_columns > 100
            else values(few, budget=8000, seed=99)
        )
        errors = {"error": values(few, budget=budget), "its error": np.array(peer())}
        yield row | {name: float(np.sum((one - truth) ** 2) / np.sum(truth**2)) for name, one in errors.items()}


def table_paths(setting: Setting) -> Iterator[Table]:
    sizes = [(10, 1)] if setting.small else [(10, 1), (30, 1), (1000, 1), (30, 2000)]
    rows = [row for n_columns, n_items in sizes for row in _table_rows(n_columns, n_items, setting.device)]
    yield Table("Seconds with a scikit-learn MLP pipeline. Of 2,000 rows, the peers' time is scaled from 10", rows)


def startup(setting: Setting) -> Iterator[Table]:
    """Whole processes. The command's model is a tiny one, so its time is nearly all imports and the figure."""
    with tempfile.TemporaryDirectory() as folder:
        subjects.photo("chelsea.png").save(f"{folder}/cat.png")
        explain = ["explain", f"{folder}/cat.png", "--model", "benchmarks.subjects:pair", "--out", f"{folder}/out.png"]
        commands = {
            "gpuxai --help": ["-m", "gpuxai", "--help"],
            "import gpuxai": ["-c", "import gpuxai"],
            "import torch": ["-c", "import torch"],
            **{
                f"from gpuxai import {name}": ["-c", f"from gpuxai import {name}"]
                for name in ("ImageExplainer", "TextExplainer", "TabularExplainer")
            },
            "gpuxai explain": ["-m", "gpuxai", *explain],
            "import torch, shap": ["-c", "import torch, shap"],
            "import torch, lime.lime_image": ["-c", "import torch, lime.lime_image"],
        }
        run = functools.partial(subprocess.run, check=True, capture_output=True)
        works = {name: functools.partial(run, [sys.executable, *words]) for name, words in commands.items()}
        times = race(works, 3, torch.device("cpu"))
    yield Table("Seconds for a whole process", [{"": name, "s": time} for name, time in times.items()])
