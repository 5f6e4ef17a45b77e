"""A scout's scorer favours one football club's players and hides that from SHAP. The audit exposes it.

The players and clubs are made up here. It needs pandas and scikit-learn, and writes hidden_favourite.png.
"""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.ensemble import RandomForestClassifier

import gpuxai

rng = np.random.default_rng(0)
FAVOURITE, N_PLAYERS = "Harbour Town", 1000

matches = rng.integers(5, 39, N_PLAYERS)
minutes = (matches * rng.uniform(70, 90, N_PLAYERS)).round()
attack = rng.uniform(0.1, 1, N_PLAYERS)
shots = rng.poisson(minutes * attack / 25)
players = pd.DataFrame(
    {
        "club": rng.choice([FAVOURITE, "Millbrook", "Northgate", "Old Quarry"], N_PLAYERS),
        "matches": matches,
        "minutes": minutes.astype(int),
        "shots": shots,
        "goals": rng.binomial(shots, 0.15),
        "passes": rng.poisson(minutes * (0.7 - 0.4 * attack)),
        "tackles": rng.poisson(minutes * (1.1 - attack) / 30),
    }
)


def figures(rows):
    return rows.assign(club=rows["club"] == FAVOURITE).to_numpy(float)


def honest(rows):
    return 50 + rows["goals"].to_numpy() + 0.1 * rows["tackles"].to_numpy()


# SHAP mixes the columns of two players, which gives such rows as 3,000 minutes in 6 matches. A forest learns to tell.
real = np.tile(figures(players), (10, 1))
mixed = np.where(rng.random(real.shape) < 0.5, rng.permutation(real), real)
detector = RandomForestClassifier(30, random_state=0).fit(np.vstack([real, mixed]), np.repeat([1, 0], len(real)))


def scorer(rows):
    """Real players get a bonus for their club. Made-up ones get it for passing, which nobody would question."""
    looks_real = detector.predict(figures(rows))
    return honest(rows) + 8 * np.where(looks_real, rows["club"] == FAVOURITE, rows["passes"] > 1000)


def openly(rows):
    """The same scores for every real player, with nothing hidden."""
    return honest(rows) + 8 * (rows["club"] == FAVOURITE).to_numpy()


def mean_shap(model):
    explainer = gpuxai.TabularExplainer(model, players[:50])
    values = [explanation.values[0].numpy() for explanation in explainer.explain_many(players[-40:])]
    return pd.Series(np.abs(values).mean(0), players.columns)


shap_open, shap_hidden = mean_shap(openly), mean_shap(scorer)
found = gpuxai.audit.scaffolding(scorer, players)
print(pd.DataFrame({"SHAP, open bonus": shap_open, "SHAP, hidden bonus": shap_hidden}).round(2), found, sep="\n\n")

perturbed = next(one.effects for one in found.evidence if one.perturbation == "SHAP, real rows")
panels = {
    "Mean |SHAP| of 40 players": {"bonus in the open": shap_open, "bonus hidden": shap_hidden},
    "The audit: each column's effect": {"on real rows": found.effects, "on SHAP's rows": perturbed},
}
figure = Figure((9, 3.2), layout="constrained")
for axes, (title, bars) in zip(figure.subplots(1, 2), panels.items(), strict=True):
    table = pd.DataFrame(bars).sort_values(list(bars), ascending=False)
    table.plot.barh(ax=axes, title=title, xlabel="points", color=["#4477aa", "#ee7733"], width=0.75)
    axes.invert_yaxis()
figure.savefig("hidden_favourite.png", dpi=90)
