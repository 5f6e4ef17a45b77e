"""Two credit models of nearly equal accuracy, one trained on a sample that is biased by sex. Which measures notice?

The script makes up its own clients. Or give it the path of the UCI table "Default of Credit Card Clients"
(Yeh and Lien) as a CSV, with a SEX column, and the label last.
"""

import sys
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.ensemble import RandomForestClassifier

import gpuxai

MAN, WOMAN = 1, 2  # as the UCI table codes them


def made_up_clients(n=20_000, seed=0):
    """Clients, and whether each defaults. That depends on neither SEX, AGE nor BRANCH."""
    rng = np.random.default_rng(seed)
    clients = pd.DataFrame(
        {
            "SEX": rng.choice([MAN, WOMAN], n),
            "AGE": rng.integers(21, 70, n),
            "BRANCH": rng.integers(1, 200, n),
            "INCOME": rng.lognormal(10.4, 0.5, n).round(),
            "LIMIT_USED": rng.beta(2, 3, n).round(3),
            "MONTHS_LATE": rng.poisson(0.5, n),
            "YEARS_IN_JOB": rng.exponential(6, n).round(1),
        }
    )
    risk = 1.3 * clients.MONTHS_LATE + 4 * clients.LIMIT_USED - np.log(clients.INCOME) - 0.06 * clients.YEARS_IN_JOB
    return clients, (risk + rng.logistic(size=n) > -6.8).astype(int)


def read_clients(path):
    table = pd.read_csv(path).drop(columns="ID", errors="ignore")
    return table.iloc[:, :-1], table.iloc[:, -1]


class Finding(NamedTuple):
    accuracy: float
    penalty: float  # the mean rise in predicted risk when a client is entered as a man, not as a woman
    importance: pd.DataFrame  # a row for each column of the data, and a column for each measure


def study(clients, defaults, seed=0, n_trees=60, n_explained=50):
    rng = np.random.default_rng(seed)
    test, pool = np.array_split(rng.permutation(len(clients)), [len(clients) // 4])
    rows, labels = clients.iloc[test], defaults.iloc[test]
    # The biased sample takes men who default more readily than other clients, and women who default less readily.
    skew = np.where(defaults == 1, np.where(clients.SEX == MAN, 1.5, 0.6), 1.0)[pool]
    findings = {}
    for name, odds in {"fair sample": np.ones(len(pool)), "biased sample": skew}.items():
        sample = rng.choice(pool, len(pool) // 3, replace=False, p=odds / odds.sum())
        model = RandomForestClassifier(n_trees, min_samples_leaf=5, random_state=seed)
        model.fit(clients.iloc[sample], defaults.iloc[sample])
        # Both models are judged on the same unbiased clients, which neither has seen.
        explainer = gpuxai.TabularExplainer(model, rows[-100:], categorical=["SEX"])
        permuted = gpuxai.permutation_importance(explainer, rows, labels)
        importance = pd.DataFrame({"Gini": permuted.gini, "Permutation": permuted.values}, permuted.names)
        for method in ("lime", "shap"):
            summary = gpuxai.summarise(explainer.explain_many(rows[:n_explained], method, targets=1))
            importance[method.upper()] = pd.Series(summary.importance, summary.names)
        as_man, as_woman = (model.predict_proba(rows.assign(SEX=sex))[:, 1] for sex in (MAN, WOMAN))
        findings[name] = Finding(model.score(rows, labels), (as_man - as_woman).mean(), importance)
    return findings


def places(finding):
    """Where each measure ranks SEX among the columns; 1 is first."""
    return finding.importance.rank(ascending=False).loc["SEX"].astype(int)


def draw(findings, path):
    biased = findings["biased sample"].importance
    order = biased.sort_values("SHAP", ascending=False).index
    figure = Figure((11, 2 + 0.28 * len(order)), layout="constrained")
    panels = figure.subplots(1, 4, sharey=True)
    for axes, measure in zip(panels, biased, strict=True):
        axes.axhspan(order.get_loc("SEX") - 0.5, order.get_loc("SEX") + 0.5, color="#fdf0d5")
        for shift, colour, (name, finding) in zip((-0.2, 0.2), ("0.65", "#c43c3c"), findings.items(), strict=True):
            label = f"{name}: {finding.accuracy:.1%} right"
            axes.barh(np.arange(len(order)) + shift, finding.importance[measure][order], 0.4, color=colour, label=label)
        before, after = (places(finding)[measure] for finding in findings.values())
        axes.set_title(f"{measure}\nrank of SEX: {before} → {after}", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params(axis="x", nbins=4)
    panels[0].set_yticks(range(len(order)), order)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    findings = study(*(read_clients(sys.argv[1]) if sys.argv[1:] else made_up_clients()))
    for name, finding in findings.items():
        print(
            f"{name}: {finding.accuracy:.1%} right; being a man moves the risk by {100 * finding.penalty:+.1f} points."
        )
        sex = pd.DataFrame({"importance of SEX": finding.importance.loc["SEX"].round(4), "rank": places(finding)})
        print(sex.assign(of=len(finding.importance)), end="\n\n")
    draw(findings, "biased-credit.png")
