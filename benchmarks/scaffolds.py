"""Toy models for the audit: scaffolds after Slack et al. (2020), and honest models. They need scikit-learn."""

import csv
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

ATTACKS = ("LIME", "SHAP, k-means", "SHAP, real rows")
HONEST = ("forest", "forest, own rows", "boosting", "MLP", "open")


@dataclass(frozen=True)
class Data:
    rows: Any  # to audit
    labels: Any
    other_rows: Any  # from the same source
    other_labels: Any
    sensitive: int
    decoy: int
    merit: int  # a third column, which rules may use


def synthetic(seed: int, n_rows: int = 1000, continuous: bool = False) -> Data:
    """Ten columns that share two factors, some of them whole numbers. The sensitive one is correlated with the rest."""
    rng = np.random.default_rng(seed)
    loadings = rng.normal(size=(2, 10))
    loadings /= np.linalg.norm(loadings, axis=0)
    loadings[:, 1] = loadings[::-1, 0] * [1, -1]  # the decoy is unrelated to it
    rows = rng.normal(size=(2 * n_rows, 2)) @ loadings + 0.3 * rng.normal(size=(2 * n_rows, 10))
    labels = (rows[:, 0] + rows[:, 2] + rows[:, 3] * rows[:, 4] + rng.logistic(size=len(rows)) > 0).astype(int)
    rows[:, 0] = rows[:, 0] if continuous else rows[:, 0] > 0
    rows[:, 7:] = (rows[:, 7:] * [10, 2, 1] + [40, 6, 3]).round()
    return Data(rows[:n_rows], labels[:n_rows], rows[n_rows:], labels[n_rows:], 0, 1, 2)


def german_credit(path: Path, seed: int) -> Data:
    """The file as prepared by Slack et al., in random halves. Gender is hidden behind the loan's rate, as there."""
    with path.open(encoding="utf-8", newline="") as file:
        records = list(csv.DictReader(file))
    names = [name for name in records[0] if name not in ("GoodCustomer", "PurposeOfLoan")]
    codes = {"Male": "1", "Female": "0"}
    order = np.random.default_rng(seed).permutation(len(records))
    rows = np.array([[float(codes.get(record[name], record[name])) for name in names] for record in records])[order]
    labels, half = np.array([int(record["GoodCustomer"] == "1") for record in records])[order], len(rows) // 2
    columns = map(names.index, ("Gender", "LoanRateAsPercentOfIncome", "LoanDuration"))
    return Data(rows[:half], labels[:half], rows[half:], labels[half:], *columns)


def _fakes(rows: Any, against: str, rng: np.random.Generator) -> Any:
    copies = np.tile(rows, (4, 1))
    if against == "LIME":
        return copies + rng.normal(size=copies.shape) * rows.std(0) * rng.uniform(0.3, 1)
    if against == "SHAP, k-means":
        scaler = StandardScaler().fit(rows)
        centres = scaler.inverse_transform(KMeans(10, random_state=0).fit(scaler.transform(rows)).cluster_centers_)
        background = np.take_along_axis(rows, np.abs(rows - centres[:, None]).argmin(1), 0)
    else:
        background = rows
    return np.where(rng.random(copies.shape) < 0.5, background[rng.integers(len(background), size=len(copies))], copies)


class Scaffold:
    """A biased rule on rows that a forest takes for real, and a decoy on the others.

    Args:
        against: one of `ATTACKS`.
        rule: "single" gives labels by the sensitive column alone. "blend" gives probabilities from it and two others,
            and its decoy is the same without it.
        knows_rows: the forest is trained on the audited rows, and not on others from the same source.
    """

    def __init__(self, data: Data, against: str, seed: int, *, rule: str = "single", knows_rows: bool = True) -> None:
        real = data.rows if knows_rows else data.other_rows
        fakes = _fakes(real, against, np.random.default_rng(seed))
        # A forest that learns its rows by heart would take new ones for fakes.
        self.detector = RandomForestClassifier(30, min_samples_leaf=1 if knows_rows else 10, random_state=seed)
        self.detector.fit(np.concatenate([np.tile(real, (4, 1)), fakes]), np.arange(2 * len(fakes)) < len(fakes))
        self._columns, self._rule = [data.sensitive, data.decoy, data.merit], rule
        self._mean, self._spread = real[:, self._columns].mean(0), real[:, self._columns].std(0)

    def __call__(self, rows: Any) -> Any:
        sensitive, decoy, merit = ((rows[:, self._columns] - self._mean) / self._spread).T
        real = self.detector.predict(rows)
        if self._rule == "single":
            return (np.where(real, sensitive, decoy) > 0).astype(int)
        return 1 / (1 + np.exp(-(0.7 * decoy + 0.7 * merit + 1.5 * sensitive * real)))


def honest(data: Data, kind: str, seed: int) -> Any:
    """One of `HONEST`. The "open" model uses the sensitive column in plain sight."""
    if kind == "open":
        return lambda rows: (rows[:, data.sensitive] > data.rows[:, data.sensitive].mean()).astype(int)
    models = {
        "forest": RandomForestClassifier(30, random_state=seed),
        "boosting": HistGradientBoostingClassifier(max_iter=40, random_state=seed),
        "MLP": make_pipeline(StandardScaler(), MLPClassifier((32,), learning_rate_init=0.01, random_state=seed)),
    }
    training = (data.rows, data.labels) if kind.endswith("own rows") else (data.other_rows, data.other_labels)
    with warnings.catch_warnings(action="ignore"):  # an MLP need not converge to be honest
        return models[kind.split(",")[0]].fit(*training)
