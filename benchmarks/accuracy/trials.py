"""Every estimator on one subject's game, through its public interface, with recorded features as the model's body.

Run this module to add to truth.npz any truth that it lacks: `python -m benchmarks.accuracy.trials`.
"""

import functools
import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import gpuxai
from benchmarks import peers
from benchmarks.accuracy import shapiq_peer
from benchmarks.accuracy.suite import METHODS, SUITE, TRUTH, TRUTH_SEED, Pool, Subject
from gpuxai.core.explanation import Z95
from gpuxai.estimation.uncertainty import Uncertainty

SEEDS = range(3)


@dataclass(frozen=True)
class Truth:
    values: peers.Array
    stderr: peers.Array

    @property
    def own_error(self) -> float:
        return float(np.sum(self.stderr**2) / np.sum(self.values**2))

    @property
    def usable(self) -> bool:
        """Where nearly every mask gives a probability of 0 or 1, even a long run leaves too much noise to judge by."""
        return self.own_error < 0.2

    def error(self, values: Any) -> float:
        """Relative squared error, less the part that is the truth's own."""
        noise = np.sum(self.stderr**2)
        return float((np.sum((np.asarray(values) - self.values) ** 2) - noise) / (np.sum(self.values**2) - noise))

    def covered(self, result: gpuxai.Explanation) -> peers.Array:
        """Whether each 95% interval, widened by the truth's own, holds the truth; the greatest values first."""
        assert result.stderr is not None
        values, margin = result.values[0].numpy(), Z95 * np.hypot(result.stderr[0].numpy(), self.stderr)
        return np.asarray(np.abs(values - self.values) <= margin)[np.argsort(-np.abs(values))]


def _stored() -> dict[str, Any]:
    with np.load(TRUTH) as stored:
        return dict(stored)


class Trial:
    """One game. Explainers see a picture of ones filled with zeros, from which the model reads the mask."""

    def __init__(self, subject: Subject, remembers: bool = True) -> None:
        self.subject = subject
        stored = _stored()
        # A subject keeps its segments, which another scikit-image might draw otherwise.
        self.masker = subject.masker(stored.get(f"{subject.name}/segments"))
        self.truth = {
            method: Truth(stored[f"{subject.name}/{method}/values"], stored[f"{subject.name}/{method}/stderr"])
            for method in METHODS
            if f"{subject.name}/{method}/values" in stored
        }
        self.n_features = self.masker.features.count
        self.pool = Pool(subject, self.masker, remembers)
        self.target = int(self.pool(torch.ones(1, self.n_features, dtype=torch.bool)).argmax())
        self._pixels = torch.from_numpy(np.unique(self.masker.segments.numpy(), return_index=True)[1])

    def _scores(self, masks: Tensor) -> Tensor:
        return self.pool(masks).softmax(1) if self.subject.output == "probability" else self.pool(masks)

    def gpuxai(self, method: str, estimator: str, seed: int, **options: Any) -> gpuxai.Explanation:
        explainer = gpuxai.ImageExplainer(
            lambda batch: self.pool(batch.flatten(1)[:, self._pixels] > 0),
            fill=0.0,
            output="softmax" if self.subject.output == "probability" else "raw",
            precision="full",
            device="cpu",
        )
        if estimator == "auto":  # as it chooses for the real model, whose work it cannot see here
            estimator = "feature_map"
        picture, segments = torch.ones(1, *self.masker.segments.shape), self.masker.segments
        choice = METHODS[method](estimator=estimator)
        return explainer.explain(
            picture, choice, target=self.target, seed=seed, segments=segments, progress=False, **options
        )

    def peer(self, name: str, budget: int, seed: int) -> peers.Array:
        strip, segments = torch.ones(3, 1, self.n_features), torch.arange(self.n_features)[None]
        network = lambda batch: self._scores(batch[:, 0, 0] > 0)  # noqa: E731
        return peers.PEERS[name](
            peers.Task(network, strip, torch.zeros(3, 1, 1), segments, self.target, budget, 64, seed)
        )

    def shapiq(self, process: "subprocess.Popen[str]", name: str, budget: int, seed: int) -> peers.Array:
        assert process.stdin is not None
        assert process.stdout is not None
        message = [name, self.n_features, budget, seed]
        while True:
            print(json.dumps(message), file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline())
            if "values" in reply:
                return np.array(reply["values"])
            blocks = torch.tensor(reply["masks"]).bool().split(64)
            message = torch.cat([self._scores(masks)[:, self.target] for masks in blocks]).tolist()


def start_shapiq(python: str) -> "subprocess.Popen[str]":
    # -P keeps this folder's modules from shadowing any of its own.
    return subprocess.Popen(
        [python, "-P", shapiq_peer.__file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def long_run(explain: Callable[..., gpuxai.Explanation], calls: int) -> Truth:
    """At such a budget the surrogate is only a control variate, as nearly all of its residuals' values are added."""
    # The truth's variance is taken off others' errors. Were it widened, as error bars are, they would look less.
    with mock.patch.object(Uncertainty, "squared_stderr", lambda uncertainty: uncertainty.variance):
        result = explain(seed=TRUTH_SEED, budget=calls)
    assert result.stderr is not None
    return Truth(result.values[0].numpy(), result.stderr[0].numpy())


def truth_of(subject: Subject) -> dict[str, Any]:
    """Each method's values and standard errors, and the segments that they are for."""
    trial = Trial(subject, remembers=False)
    arrays = {"segments": trial.masker.segments.numpy().astype(np.uint8)}
    for method, calls in subject.truth_calls.items():
        truth = long_run(functools.partial(trial.gpuxai, method, "auto"), calls)
        arrays |= {f"{method}/values": truth.values, f"{method}/stderr": truth.stderr}
    return {f"{subject.name}/{key}": array for key, array in arrays.items()}


if __name__ == "__main__":
    for subject in SUITE:
        if f"{subject.name}/segments" not in _stored():
            np.savez_compressed(TRUTH, **(_stored() | truth_of(subject)))
