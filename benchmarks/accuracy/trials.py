"""Every estimator on one subject's games, through its public interface, with recorded logits as the model."""

import json
import subprocess
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gpuxai
from benchmarks import peers
from benchmarks.accuracy import shapiq_peer
from benchmarks.accuracy.suite import METHODS, OUTPUTS, TRUTH, Pool, Subject
from gpuxai.core.explanation import Z95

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
        """Where nearly every mask gives a probability of 0, even a long run leaves too much noise to judge by."""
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


class Trial:
    """One game. Explainers see a picture of ones filled with zeros, from which the model reads the mask."""

    def __init__(self, subject: Subject, output: str, pool: Pool | None = None) -> None:
        self.subject, self.output = subject, output
        with np.load(TRUTH) as stored:
            own = {key.split("/", 1)[1]: stored[key] for key in stored if key.startswith(f"{subject.name}/")}
        row = OUTPUTS.index(output)
        self.truth = {name: Truth(own[f"{name}/values"][row], own[f"{name}/stderr"][row]) for name in METHODS}
        self.target = int(own["target"])
        self.masker = subject.masker(own["segments"])
        self.n_features = self.masker.features.count
        self.pool = pool or Pool(subject, self.masker)
        self._pixels = torch.from_numpy(np.unique(own["segments"], return_index=True)[1])

    def _scores(self, masks: Tensor) -> Tensor:
        return self.pool(masks).softmax(1) if self.output == "probability" else self.pool(masks)

    def gpuxai(self, method: str, estimator: str, seed: int, **options: Any) -> gpuxai.Explanation:
        explainer = gpuxai.ImageExplainer(
            lambda batch: self.pool(batch.flatten(1)[:, self._pixels] > 0),
            fill=0.0,
            output="softmax" if self.output == "probability" else "raw",
            precision="full",
            device="cpu",
        )
        picture, segments = torch.ones(1, *self.masker.segments.shape), self.masker.segments
        choice = METHODS[method](estimator=estimator)
        return explainer.explain(
            picture, choice, target=self.target, seed=seed, segments=segments, progress=False, **options
        )

    def peer(self, name: str, budget: int, seed: int) -> peers.Array:
        strip, segments = torch.ones(3, 1, self.n_features), torch.arange(self.n_features)[None]
        network = lambda batch: self._scores(batch[:, 0, 0] > 0)  # noqa: E731
        return peers.PEERS[name](
            peers.Task(network, strip, torch.zeros(3, 1, 1), segments, self.target, budget, 500, seed)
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
            message = self._scores(torch.tensor(reply["masks"]).bool())[:, self.target].tolist()


def start_shapiq(python: str) -> "subprocess.Popen[str]":
    # -P keeps this folder's modules from shadowing any of its own.
    return subprocess.Popen(
        [python, "-P", shapiq_peer.__file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
