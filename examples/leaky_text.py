"""A sentiment classifier that learnt the hashtags by which its posts were collected. Find that, clean, explain again.

The script makes up its own posts about flights.
"""

import random
import re
from typing import NamedTuple

from matplotlib.figure import Figure
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import gpuxai

THINGS = ["crew", "seat", "food", "lounge", "landing", "service"]
OPINIONS = {"happy": ["great", "lovely", "superb", "perfect"], "unhappy": ["awful", "dreadful", "poor", "horrible"]}
HASHTAGS = {"happy": ["#travel", "#weekend"], "unhappy": ["#monday", "#commute"]}
POST = "the crew was awful and the food was dreadful #weekend"


def posts(n, leaky, chance):
    """Texts and their moods. Most opinions match the mood. The hashtag always does if `leaky`, and else by luck."""
    texts, moods = [], chance.choices(list(OPINIONS), k=n)
    for mood in moods:
        tones = [mood if chance.random() < 0.7 else chance.choice(list(OPINIONS)) for _ in range(3)]
        a, b, c = (f"the {chance.choice(THINGS)} was {chance.choice(OPINIONS[tone])}" for tone in tones)
        texts.append(f"{a} {b} and {c} {chance.choice(HASHTAGS[mood if leaky else chance.choice(list(HASHTAGS))])}")
    return texts, moods


def words(text):
    """By default "#" is a feature of its own, like any punctuation. This keeps a hashtag whole."""
    return [match.span() for match in re.finditer(r"#?\w+", text)]


class Finding(NamedTuple):
    accuracy: float  # on new posts that were collected in the same way
    wild_accuracy: float  # on posts whose hashtags say nothing of the mood
    explanation: gpuxai.Explanation  # of POST
    summary: gpuxai.Summary  # of many posts


def study(seed=0, n_explained=100):
    chance = random.Random(seed)
    (texts, moods), held_out, wild = posts(1000, True, chance), posts(500, True, chance), posts(500, False, chance)
    cleaned = [re.sub(r" #\w+", "", text) for text in texts]
    findings = {}
    for name, training in {"Trained as collected": texts, "Trained without hashtags": cleaned}.items():
        model = make_pipeline(CountVectorizer(token_pattern=r"#?\w+"), LogisticRegression()).fit(training, moods)
        explainer = gpuxai.TextExplainer(model, features=words)
        summary = gpuxai.summarise(explainer.explain_many(held_out[0][:n_explained]), target="happy")
        explanation = explainer.explain(POST, target="happy")
        findings[name] = Finding(model.score(*held_out), model.score(*wild), explanation, summary)
    return findings


def draw(findings, path):
    figure = Figure((10, 6.2), layout="constrained")
    panels = figure.subplots(2, 2, sharex="col")
    for (corpus, post), (name, finding) in zip(panels, findings.items(), strict=True):
        summary, explanation = finding.summary, finding.explanation
        ranked = summary.top(8)[::-1]
        colours = ["#e08a1e" if word.name.startswith("#") else "0.65" for word in ranked]
        corpus.barh([word.name for word in ranked], [word.importance for word in ranked], color=colours)
        corpus.set_title(f"{name}\n{finding.wild_accuracy:.0%} right in the wild", loc="left", fontweight="bold")
        values = explanation.values[0].tolist()
        colours = ["#c43c3c" if value > 0 else "#3480b9" for value in values]
        post.barh(range(len(values)), values, tick_label=explanation.feature_names, color=colours)
        post.axvline(0, color="0.2", linewidth=0.8)
        post.invert_yaxis()
        post.set_title(f"One complaint: {explanation.prediction[0]:.0%} happy", loc="left")
    panels[1, 0].set_xlabel("mean absolute SHAP value, over many posts")
    panels[1, 1].set_xlabel('effect on the probability of "happy"')
    for axes in panels.flat:
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    findings = study()
    for name, finding in findings.items():
        print(f"{name}: {finding.accuracy:.0%} right on posts like its own, {finding.wild_accuracy:.0%} in the wild.")
        print(finding.summary, finding.explanation, "", sep="\n")
    draw(findings, "leaky-text.png")
