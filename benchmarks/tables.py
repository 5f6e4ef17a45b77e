"""A small MLP on scikit-learn's 30-column breast cancer table, beside shap and lime."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import shap
import torch
from lime.lime_tabular import LimeTabularExplainer
from sklearn.datasets import load_breast_cancer
from torch import nn

import gpuxai
from benchmarks.harness import Setting, Table, race, seconds
from benchmarks.memory import in_new_process, peak_megabytes
from benchmarks.peers import Array


def mlp(n_columns: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(n_columns, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))


def trained(device: torch.device) -> tuple[nn.Module, Array]:
    table, labels = load_breast_cancer(return_X_y=True)
    table, net = ((table - table.mean(0)) / table.std(0)).astype(np.float32), mlp(30)
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(60):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(torch.tensor(table)), torch.tensor(labels), label_smoothing=0.02).backward()
        optimiser.step()
    return net.eval().to(device), table


def predictor(net: nn.Module, device: torch.device) -> Callable[[Array], Array]:
    return torch.no_grad()(lambda rows: net(torch.as_tensor(rows).to(device, torch.float32)).softmax(1).cpu().numpy())


def table_race(setting: Setting) -> Iterator[Table]:
    """Both at their defaults. The peers explain one row after another, so 50 rows give their time per row."""
    net, table = trained(setting.device)
    rng, predict = np.random.default_rng(1), predictor(net, setting.device)
    background, rows = table[rng.choice(len(table), 100, replace=False)], table[rng.choice(len(table), 1000)]
    rows, few = (rows[:4], rows[:2]) if setting.small else (rows, rows[:50])
    kernel = shap.KernelExplainer(lambda x: predict(x)[:, 1], background)
    tabular = LimeTabularExplainer(table, random_state=0)

    def lime(k: int) -> Array:
        values = np.zeros(few.shape)
        for row, own in zip(few, values, strict=True):
            for feature, value in tabular.explain_instance(row, predict, num_features=k).local_exp[1]:
                own[feature] = value
        return values

    def ours(data: Array, method: Any, some: Array, **options: Any) -> Array:
        explainer = gpuxai.TabularExplainer(net, data, output="probability")
        return np.stack([one.values[0] for one in explainer.explain_many(some, method, targets=1, **options)])

    np.random.seed(0)
    cases: dict[str, tuple[Array, Any, int, Callable[[], Array]]] = {
        "SHAP, 100 background rows": (
            background,
            "shap",
            8000,
            lambda: kernel.shap_values(few, l1_reg=False, silent=True),
        ),
        "LIME, five features": (table, gpuxai.Lime(top_k=5), 200_000, lambda: lime(5)),
        "LIME, all features": (table, gpuxai.Lime(), 200_000, lambda: lime(30)),
    }
    lines = []
    for name, (data, method, long_run, peer) in cases.items():
        truth = ours(data, method, few, budget=long_run, seed=99)
        found = {"gpuxai": ours(data, method, few), "peer": peer()}
        errors = {f"{who}: error": float(np.sum((one - truth) ** 2) / np.sum(truth**2)) for who, one in found.items()}
        times = race({"gpuxai": functools.partial(ours, data, method, rows), "peer": peer}, 1, setting.device)
        each = {"gpuxai: ms": 1000 * times["gpuxai"] / len(rows), "peer: ms": 1000 * times["peer"] / len(few)}
        lines.append({"": name} | errors | each | {"speed-up": each["peer: ms"] / each["gpuxai: ms"]})
    yield Table(f"Relative squared error and milliseconds for each of {len(rows):,} rows of 30 columns", lines)


def _peak(device: torch.device, n_rows: int, n_columns: int, method: str) -> dict[str, Any]:
    table = torch.randn(n_rows + 1, n_columns, generator=torch.Generator().manual_seed(0))
    explainer = gpuxai.TabularExplainer(mlp(n_columns).to(device), table[1:], output="probability")
    before, results = peak_megabytes(device), []
    time = seconds(lambda: results.append(explainer.explain(table[0], method, progress=False)), device)
    return {"model calls": f"{results[0].n_evals:,}", "s": time, "MB more": peak_megabytes(device) - before}


def table_memory(setting: Setting) -> Iterator[Table]:
    sizes = [(20, 14)] if setting.small else [(100, 30), (10_000, 30), (100, 1000), (10_000, 1000)]
    rows = [
        {"method": method, "background": n_rows, "columns": n_columns}
        | in_new_process(_peak, setting.device, n_rows, n_columns, method)
        for method in ("shap", "lime")
        for n_rows, n_columns in sizes
    ]
    yield Table("One explanation at the default budget, and how far it raises the peak memory", rows)
